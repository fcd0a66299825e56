//! Finds a value for one part of a request, given which atoms must hold and which must not.
//!
//! Ranges and hosts are not enumerated: it is enough to try the values at the edges of each atom.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aee_lang::{Comparison, Host};
use ipnet::IpNet;

use super::text::{self, FILLER};
use super::{Atom, Budget, BudgetExhausted, RequestPart, Value};

/// Choosing one bit of a number costs this many steps, and one more for each demand.
const BIT_COST: usize = 10;
const HTTPS_PORT: i128 = 443;
const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// How a pattern for hosts is read.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum HostRole {
    /// The pattern is a target of `allow connect`. `*` then matches no address, and a wide block matches
    /// neither loopback nor the unspecified address.
    Grant,
    /// The pattern is in a `deny connect` or an `except`, where it matches all that it mentions.
    Mention,
    /// The pattern is the host of a URL.
    Url,
}

impl Atom {
    pub(super) fn holds(&self, value: Option<&Value>) -> bool {
        let number = if let Some(Value::Number(number)) = value { *number } else { 0 };
        let text = if let Some(Value::Text(text)) = value { text } else { "" };
        match self {
            Self::Among(set) => set >> number & 1 == 1,
            Self::Between(least, most) => (*least..=*most).contains(&number),
            Self::Bits { mask, operator, value } => {
                comparison_holds(*operator, (number as u64 & mask).cmp(value))
            }
            Self::Text(pattern) => pattern.matches(text),
            Self::Host(pattern, role) => {
                matches!(value, Some(Value::Host(host)) if host_matches(pattern, *role, host))
            }
            Self::Every(formula) => {
                // The search paid for each entry when it made the list.
                let holds = |entry| formula.holds(entry, &mut Budget(0));
                matches!(value, Some(Value::List(entries)) if !entries.is_empty() && entries.iter().all(holds))
            }
            Self::Program(program) => {
                program == text || base_name(program) == text || base_name(text) == program
            }
        }
    }
}

fn comparison_holds(operator: Comparison, order: Ordering) -> bool {
    match operator {
        Comparison::Equal => order.is_eq(),
        Comparison::NotEqual => order.is_ne(),
        Comparison::Less => order.is_lt(),
        Comparison::LessOrEqual => order.is_le(),
        Comparison::Greater => order.is_gt(),
        Comparison::GreaterOrEqual => order.is_ge(),
    }
}

/// Returns the last component of an absolute path. Any other name is left whole, since a program in the
/// workspace or the home is not the one that a bare name finds.
fn base_name(program: &str) -> &str {
    program.rsplit('/').next().filter(|_| program.starts_with('/')).unwrap_or(program)
}

fn host_matches(pattern: &Host, role: HostRole, host: &Host) -> bool {
    let address = match host {
        Host::Block(one) => Some(one.addr()),
        Host::Localhost => Some(Ipv4Addr::LOCALHOST.into()),
        _ => None,
    };
    match (pattern, host, address) {
        (Host::Any, _, _) => address.is_none() || role == HostRole::Mention,
        (Host::Name(exact), Host::Name(name), _) => exact == name,
        (Host::Subdomains(parent), Host::Name(name), _) => {
            name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
        }
        (Host::Localhost, _, Some(address)) => LOCALHOST.contains(&address),
        (Host::Block(block), Host::Localhost, _) if role == HostRole::Url => {
            LOCALHOST.map(IpNet::from).contains(block)
        }
        (Host::Block(block), _, Some(address)) => {
            let opens = !address.is_loopback() || block.network().is_loopback();
            block.contains(&address)
                && (role == HostRole::Mention
                    || opens && (role == HostRole::Url || !address.is_unspecified()))
        }
        _ => false,
    }
}

/// Returns a value for which each atom of `demands` gives the result beside it, if there is one.
pub fn find(
    part: &RequestPart,
    demands: &[(&Atom, bool)],
    budget: &mut Budget,
) -> Result<Option<Value>, BudgetExhausted> {
    let atoms = || demands.iter().rev().map(|(atom, _)| *atom);
    let candidates: Box<dyn Iterator<Item = Value>> = match atoms().next() {
        Some(Atom::Text(_)) => {
            let patterns = demands.iter().filter_map(|(atom, wanted)| match atom {
                Atom::Text(pattern) => Some((pattern, *wanted)),
                _ => None,
            });
            return Ok(
                text::find(&patterns.collect::<Vec<_>>(), budget)?.map(|text| Value::Text(text.into()))
            );
        }
        Some(Atom::Bits { .. }) => {
            let undecided = vec![true; demands.len()];
            let found = find_bits(demands, u64::BITS, undecided, &mut HashSet::new(), budget)?;
            return Ok(found.map(|number| Value::Number(number.into())));
        }
        Some(Atom::Between(..)) => {
            let usual = if *part == RequestPart::Port { HTTPS_PORT } else { 0 };
            let edges = atoms().flat_map(|atom| match *atom {
                Atom::Between(least, most) => vec![most + 1, least - 1, least],
                _ => Vec::new(),
            });
            Box::new([usual].into_iter().chain(edges).map(Value::Number))
        }
        Some(Atom::Host(..)) => {
            let patterns =
                atoms().filter_map(|atom| if let Atom::Host(host, _) = atom { Some(host) } else { None });
            let fresh = (0..=demands.len()).map(|count| Host::Name(format!("{}.test", filler_label(count))));
            let others = (0..=demands.len()).map(|count| Host::Name(filler_label(count)));
            let near = patterns.flat_map(|pattern| boundary_hosts(pattern, demands.len()));
            let special = ["127.0.0.1", "127.0.0.2", "128.0.0.1", "::1", "::2", "::1:0:0:0"].into_iter();
            let special = special.filter_map(|text| text.parse().ok().and_then(address_as_host));
            Box::new(fresh.take(2).chain(near).chain(special).chain(others).map(Value::Host))
        }
        Some(Atom::Program(_)) => {
            let named = atoms().flat_map(|atom| match atom {
                Atom::Program(name) => {
                    vec![name.clone(), format!("/{FILLER}/{}", base_name(name)), base_name(name).to_owned()]
                }
                _ => Vec::new(),
            });
            Box::new((0..=demands.len()).map(filler_label).chain(named).map(|name| Value::Text(name.into())))
        }
        _ => Box::new((0..i128::from(u32::BITS)).map(Value::Number)),
    };
    for value in candidates {
        let failing = demands.iter().position(|(atom, wanted)| atom.holds(Some(&value)) != *wanted);
        budget.spend(failing.unwrap_or(demands.len()) + 1)?;
        if failing.is_none() {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

fn filler_label(count: usize) -> String {
    if count == 0 { FILLER.to_owned() } else { format!("{FILLER}{count}") }
}

/// Returns `None` for an IPv4-mapped address (`::ffff:a.b.c.d`), which is not a host of its own.
fn address_as_host(address: IpAddr) -> Option<Host> {
    (address == address.to_canonical()).then(|| Host::Block(address.into()))
}

/// Returns the hosts at each edge of a pattern, given that at most `others` other patterns take names from
/// it.
fn boundary_hosts(pattern: &Host, others: usize) -> Box<dyn Iterator<Item = Host> + '_> {
    match pattern {
        Host::Subdomains(parent) => {
            Box::new((0..=others).map(move |count| Host::Name(format!("{}.{parent}", filler_label(count)))))
        }
        Host::Any => Box::new(std::iter::empty()),
        Host::Block(block) => {
            let after = |address| match address {
                IpAddr::V4(v4) => IpAddr::from(Ipv4Addr::from(v4.to_bits().wrapping_add(1))),
                IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits().wrapping_add(1)).into(),
            };
            let (first, past) = (block.network(), after(block.broadcast()));
            Box::new([after(first), first, after(past), past].into_iter().filter_map(address_as_host))
        }
        exact => Box::new([exact.clone()].into_iter()),
    }
}

/// Finds the least number that meets `demands`, choosing its `left` lowest bits from the highest down. A test
/// is `undecided` while the bits so far equal its own. `failed` holds the states that were already tried.
fn find_bits(
    demands: &[(&Atom, bool)],
    left: u32,
    undecided: Vec<bool>,
    failed: &mut HashSet<(u32, Vec<bool>)>,
    budget: &mut Budget,
) -> Result<Option<u64>, BudgetExhausted> {
    budget.spend(demands.len() + BIT_COST)?;
    let met = |order: &dyn Fn(u64, u64) -> Option<Ordering>| -> Option<Vec<bool>> {
        let each = demands.iter().zip(&undecided).map(|((atom, wanted), open)| match **atom {
            Atom::Bits { mask, operator, value } if *open => match order(mask, value) {
                Some(order) => (comparison_holds(operator, order) == *wanted).then_some(false),
                None => Some(true),
            },
            _ => Some(false),
        });
        each.collect()
    };
    let Some(bit) = left.checked_sub(1) else { return Ok(met(&|_, _| Some(Ordering::Equal)).map(|_| 0)) };
    for choice in [0, 1 << bit] {
        let order =
            |mask: u64, value: u64| Some((choice & mask).cmp(&(value & 1 << bit))).filter(|to| to.is_ne());
        if let Some(next) = met(&order).filter(|next| failed.insert((bit, next.clone())))
            && let Some(rest) = find_bits(demands, bit, next, failed, budget)?
        {
            return Ok(Some(choice | rest));
        }
    }
    Ok(None)
}
