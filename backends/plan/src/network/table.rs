//! Decides connections. A decision looks up the request's own names and blocks,
//! so its cost does not depend on how many other rules there are.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::{ConnectRule, Endpoint, Host, LOCALHOST, Ports, Protocol};
use crate::{Effect, Origin};

/// A connection to decide: to a name before it is resolved, to an address, or to a name at one of its
/// addresses.
#[derive(Clone, Copy, Debug)]
pub struct Dial<'a> {
    pub protocol: Protocol,
    pub port: u16,
    /// The name is in lower case, without a final dot.
    pub name: Option<&'a str>,
    pub address: Option<(IpAddr, Scope)>,
    /// This is `None` where the program is not known. A `by` then holds for a deny, and not for an allow.
    pub caller: Option<&'a Caller>,
}

/// The program that made a connection.
#[derive(Clone, Debug)]
pub struct Caller {
    pub executable: String,
    /// These entries of `by` lists name the program.
    pub known_as: Vec<String>,
}

impl Dial<'_> {
    /// Returns every host pattern that could name the peer. Only blocks with the lengths in `prefixes` are
    /// included.
    pub fn hosts(self, prefixes: &BTreeSet<u8>) -> impl Iterator<Item = Host> {
        let parents = std::iter::successors(self.name, |name| Some(name.split_once('.')?.1)).skip(1);
        let address = self.address.map(|(address, _)| address.to_canonical());
        let blocks = prefixes.iter().filter_map(move |&prefix| IpNet::new(address?, prefix).ok());
        std::iter::once(Host::Any)
            .chain(self.name.map(|name| Host::Name(name.to_owned())))
            .chain(parents.map(|parent| Host::Subdomains(parent.to_owned())))
            .chain(address.filter(|address| LOCALHOST.contains(address)).map(|_| Host::Localhost))
            .chain(blocks.map(|block| Host::Block(block.trunc())))
    }
}

impl std::fmt::Display for Dial<'_> {
    /// Writes the request as a policy spells it.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let host = match (self.name, self.address) {
            (None, Some((address, _))) => Host::Block(address.into()),
            (name, _) => Host::Name(name.unwrap_or_default().to_owned()),
        };
        write!(f, "{} {}", self.protocol.action(), Endpoint { host, ports: Ports(self.port, self.port) })
    }
}

/// How near an address is, which limits the names that may lead to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Public,
    Private,
    /// The address is loopback, link-local, multicast, or one of the host's own.
    Local,
}

impl Scope {
    /// Classifies an address. `is_host_address` says that one of the host's interfaces has it.
    pub fn of(address: IpAddr, is_host_address: bool) -> Self {
        let v4 = |octets: [u8; 4]| match octets {
            [0 | 127 | 224..=239, ..] | [169, 254, ..] | [255, 255, 255, 255] => Self::Local,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => Self::Private,
            _ => Self::Public,
        };
        match address.to_canonical() {
            _ if is_host_address => Self::Local,
            IpAddr::V4(address) => v4(address.octets()),
            IpAddr::V6(address) => match address.octets() {
                // NAT64 carries an IPv4 address.
                [0, 0x64, 0xff, 0x9b, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d] => v4([a, b, c, d]),
                [0xfe, 0x80..=0xbf, ..] | [0xff, ..] => Self::Local,
                [0xfc | 0xfd, ..] => Self::Private,
                _ if address.to_bits() <= 1 => Self::Local,
                _ => Self::Public,
            },
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Private => "private",
            Self::Local => "local",
        }
    }
}

/// A decision, with the rule that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    Allowed(&'a Origin),
    Denied(&'a Origin),
    /// No rule allows the request, so it is denied.
    Default,
}

impl Verdict<'_> {
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allowed(_))
    }
}

/// One endpoint of the rule with this index, from its targets or from its `except`.
struct EndpointEntry {
    rule: usize,
    ports: Ports,
    except: bool,
}

/// The `connect` rules, indexed by protocol and host pattern.
pub struct Table {
    rules: Vec<ConnectRule>,
    entries: HashMap<(Protocol, Host), Vec<EndpointEntry>>,
    /// These are the prefix lengths that the rules' blocks have, which are the only ones worth looking up.
    prefixes: BTreeSet<u8>,
}

impl Table {
    pub fn new(rules: Vec<ConnectRule>) -> Self {
        let mut entries = HashMap::<_, Vec<_>>::new();
        let mut prefixes = BTreeSet::new();
        for (index, rule) in rules.iter().enumerate() {
            for (endpoints, except) in [(&rule.endpoints, false), (&rule.except, true)] {
                for Endpoint { host, ports } in endpoints {
                    if let Host::Block(block) = host {
                        prefixes.insert(block.prefix_len());
                    }
                    entries.entry((rule.protocol, host.clone())).or_default().push(EndpointEntry {
                        rule: index,
                        ports: *ports,
                        except,
                    });
                }
            }
        }
        Self { rules, entries, prefixes }
    }

    /// Decides a connection. A deny beats any allow.
    ///
    /// An exact name may lead to a public or a private address, and a wildcard only to a public one. Any
    /// other address needs a rule that allows the address itself as well.
    pub fn decide(&self, dial: Dial<'_>) -> Verdict<'_> {
        let address = dial.address.map(|(address, _)| address.to_canonical());
        match (dial.name, dial.address) {
            (None, _) => {
                self.decide_with(dial, |host| *host == Host::Localhost || block_grants(host, address))
            }
            (Some(_), address) => {
                let by_address = address.is_some() && self.address_rule_allows(dial);
                self.decide_with(dial, |host| match (host, address.map(|(_, scope)| scope)) {
                    (Host::Localhost | Host::Block(_), _) => false,
                    (_, None | Some(Scope::Public)) | (Host::Name(_), Some(Scope::Private)) => true,
                    _ => by_address,
                })
            }
        }
    }

    /// Returns whether a rule on addresses allows the dial, whatever its name.
    pub fn address_rule_allows(&self, dial: Dial<'_>) -> bool {
        let address = dial.address.map(|(address, _)| address.to_canonical());
        self.decide_with(Dial { name: None, ..dial }, |host| block_grants(host, address)).is_allowed()
    }

    /// Returns a rule that could deny the dial at some address, for a name whose address will never be known.
    ///
    /// That is a `deny` on addresses, or the `except` of the rules that allow the name. One that is not
    /// optional comes first.
    pub fn needing_address(&self, dial: Dial<'_>) -> Option<&Origin> {
        let by_name = |endpoint: &Endpoint| {
            endpoint.ports.contains(dial.port)
                && dial.hosts(&BTreeSet::new()).any(|host| host == endpoint.host)
        };
        let by_address = |endpoint: &Endpoint| {
            endpoint.ports.contains(dial.port) && matches!(endpoint.host, Host::Block(_) | Host::Localhost)
        };
        let applicable = |effect| {
            self.rules.iter().filter(move |rule: &&ConnectRule| {
                (rule.effect, rule.protocol) == (effect, dial.protocol)
                    && applies_to_caller(rule, dial)
                    && !rule.except.iter().any(by_name)
            })
        };
        let mut allows =
            Vec::from_iter(applicable(Effect::Allow).filter(|rule| rule.endpoints.iter().any(by_name)));
        if !allows.iter().all(|rule| rule.except.iter().any(by_address)) {
            allows.clear();
        }
        let denies = applicable(Effect::Deny).filter(|rule| rule.endpoints.iter().any(by_address));
        denies.chain(allows).map(|rule| &rule.origin).min_by_key(|origin| origin.optional)
    }

    /// Returns whether the dial is allowed by a rule that names its host in full, with no wildcard.
    pub fn names_exactly(&self, dial: Dial<'_>) -> bool {
        self.decide_with(dial, |host| matches!(host, Host::Name(_))).is_allowed()
    }

    /// Returns the part of the dial's name that the sandbox chose, and the rule that leaves it that choice. There is
    /// none if a rule names the host in full, is `trusted`, or allows every name.
    pub fn chosen_part<'a>(&self, dial: Dial<'a>) -> Option<(&'a str, &Origin)> {
        let name = dial.name.filter(|_| !self.names_exactly(dial))?;
        let allows = self.applicable(dial).into_iter().filter(|(_, _, rule)| rule.effect == Effect::Allow);
        let chosen = allows.map(|(host, _, rule)| match host {
            Host::Subdomains(parent) if !rule.origin.trusted => {
                Some((name.strip_suffix(parent.as_str())?.strip_suffix('.')?, &rule.origin))
            }
            _ => None,
        });
        chosen.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|(part, _)| part.len())
    }

    /// Returns each rule that applies to the dial, with the host pattern by which it does and its index.
    fn applicable(&self, dial: Dial<'_>) -> Vec<(&Host, usize, &ConnectRule)> {
        let matching: Vec<_> = dial
            .hosts(&self.prefixes)
            .filter_map(|host| self.entries.get_key_value(&(dial.protocol, host)))
            .flat_map(|((_, host), entries)| entries.iter().map(move |entry| (host, entry)))
            .filter(|(_, entry)| entry.ports.contains(dial.port))
            .collect();
        let excepted: BTreeSet<_> =
            matching.iter().filter(|(_, entry)| entry.except).map(|(_, entry)| entry.rule).collect();
        let unexcepted = matching.into_iter().filter(|(_, entry)| !excepted.contains(&entry.rule));
        let rules =
            unexcepted.filter_map(|(host, entry)| Some((host, entry.rule, self.rules.get(entry.rule)?)));
        rules.filter(|(.., rule)| applies_to_caller(rule, dial)).collect()
    }

    /// Returns the first deny that matches, or else the first allow that matches by a host that `grants`
    /// accepts.
    fn decide_with(&self, dial: Dial<'_>, grants: impl Fn(&Host) -> bool) -> Verdict<'_> {
        let ranked = self.applicable(dial).into_iter().filter_map(|(host, index, rule)| {
            (rule.effect == Effect::Deny || grants(host))
                .then_some(((rule.effect == Effect::Allow, index), rule))
        });
        match ranked.min_by_key(|(rank, _)| *rank) {
            Some((_, rule)) if rule.effect == Effect::Allow => Verdict::Allowed(&rule.origin),
            Some((_, rule)) => Verdict::Denied(&rule.origin),
            None => Verdict::Default,
        }
    }
}

/// Returns whether the rule's `by` includes the program that dials.
fn applies_to_caller(rule: &ConnectRule, dial: Dial<'_>) -> bool {
    let is_named = |caller: &Caller| caller.known_as.iter().any(|name| rule.by.contains(name));
    rule.by.is_empty() || dial.caller.map_or(rule.effect == Effect::Deny, is_named)
}

/// Returns whether an allowed block grants an address in it. Only a block that starts inside loopback grants
/// loopback, and none grants the unspecified address.
fn block_grants(host: &Host, address: Option<IpAddr>) -> bool {
    match (host, address) {
        (Host::Block(block), Some(address)) if address.is_loopback() => block.network().is_loopback(),
        (Host::Block(_), Some(address)) => !address.is_unspecified(),
        _ => false,
    }
}
