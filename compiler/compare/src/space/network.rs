//! Builds the spaces of connections.
//!
//! A connection to a name is compared twice: by its name alone, and then with the address that it resolves
//! to.

use aee_lang::{Endpoint, Host, Kind, Policy, Ports, Protocol, Request, Rule, Targets};

use super::{Clause, ClauseRole, PolicyPair, RequestSpace, SpaceKind, not_excepted, roles};
use crate::logic::{
    Assignment, Atom, Budget, BudgetExhausted, Formula, HostRole, RequestPart, all, any, atom,
};

/// No rule on a name grants these addresses by itself.
const LOCAL: [&str; 8] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/127",
    "fe80::/10",
    "ff00::/8",
];
/// An exact name may lead to these addresses, but a wildcard may not.
const PRIVATE: [&str; 5] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];

pub fn spaces<'a>(
    pair: &PolicyPair<'a>,
    budget: &mut Budget,
) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
    let space = |protocol| {
        let sides = pair.sides(budget, |policy| clauses(policy, protocol, |_| true))?;
        Ok(RequestSpace::new(sides, all([]), Box::new(move |assignment, _| spell(protocol, assignment))))
    };
    [Protocol::Tcp, Protocol::Udp].into_iter().map(space).collect()
}

fn spell(protocol: Protocol, assignment: &Assignment) -> Vec<String> {
    let endpoint = endpoint(assignment);
    let hosts = [endpoint.host.clone(), Host::Block(std::net::IpAddr::from([127, 0, 0, 1]).into())];
    let peers = hosts.into_iter().take(if endpoint.host == Host::Localhost { 2 } else { 1 });
    let peers = peers.filter_map(|host| Endpoint { host, ports: endpoint.ports }.peer());
    peers
        .map(|peer| phrase_with_program(Request::Connect(protocol, peer, endpoint.ports), assignment))
        .collect()
}

pub fn endpoint(assignment: &Assignment) -> Endpoint {
    let host = assignment.host(&RequestPart::Host).cloned().unwrap_or(Host::Localhost);
    Endpoint { host, ports: Ports::one(assignment.number(&RequestPart::Port) as u16) }
}

/// Spells a request, with a `by` if the assignment names a program.
pub fn phrase_with_program(request: Request, assignment: &Assignment) -> String {
    match assignment.text(&RequestPart::Program) {
        "" => request.to_string(),
        program => Request::By(Box::new(request), program.to_owned()).to_string(),
    }
}

pub fn ports(ports: &Ports) -> Formula {
    atom(RequestPart::Port, Atom::Between(ports.first.into(), ports.last.into()))
}

pub fn endpoint_matches(endpoint: &Endpoint, role: HostRole) -> Formula {
    all([atom(RequestPart::Host, Atom::Host(endpoint.host.clone(), role)), ports(&endpoint.ports)])
}

pub fn program_matches(rule: &Rule) -> Formula {
    match rule.by.as_slice() {
        [] => all([]),
        programs => {
            any(programs.iter().map(|program| atom(RequestPart::Program, Atom::Program(program.clone()))))
        }
    }
}

/// Returns the index key of a host pattern, which starts the key of every host that it matches. It ends in
/// `/` if the pattern is one host, so that a path can follow.
pub fn key(host: &Host) -> String {
    let backward = |name: &str| name.rsplit('.').flat_map(|label| [label, "."]).collect::<String>();
    match host {
        Host::Any => String::new(),
        Host::Name(name) => format!("name.{}/", backward(name)),
        Host::Subdomains(parent) => format!("name.{}", backward(parent)),
        Host::Localhost => "local.".to_owned(),
        Host::Block(block) if block.network().is_loopback() => "local.".to_owned(),
        Host::Block(block) if block.prefix_len() < 8 || block.network().is_unspecified() => String::new(),
        Host::Block(block) => {
            let bytes = match block.addr() {
                std::net::IpAddr::V4(v4) => v4.octets().to_vec(),
                std::net::IpAddr::V6(v6) => v6.octets().to_vec(),
            };
            let whole = bytes.iter().take(usize::from(block.prefix_len() / 8)).map(|byte| format!("{byte}."));
            let end = if block.prefix_len() == block.max_prefix_len() { "/" } else { "" };
            format!("{}.{}{end}", bytes.len(), whole.collect::<String>())
        }
    }
}

fn rules(policy: &Policy, wanted: Protocol) -> impl Iterator<Item = (&Rule, &Targets<Endpoint>, ClauseRole)> {
    roles(policy).filter_map(move |(rule, kind, role)| match kind {
        Kind::Connect { protocol, endpoints } if *protocol == wanted => Some((rule, endpoints, role)),
        _ => None,
    })
}

/// Returns the clauses of the `connect` rules, for the targets whose keys are `wanted`.
pub fn clauses(policy: &Policy, protocol: Protocol, wanted: impl Fn(&str) -> bool) -> Vec<Clause<'_>> {
    let mut clauses = Vec::new();
    for (rule, endpoints, role) in rules(policy, protocol) {
        let rest = all([
            program_matches(rule),
            not_excepted(endpoints, |endpoint| endpoint_matches(endpoint, HostRole::Mention)),
        ]);
        let host_role = if role == ClauseRole::Grant { HostRole::Grant } else { HostRole::Mention };
        let keyed = endpoints
            .list
            .iter()
            .enumerate()
            .map(|(target, endpoint)| (target, endpoint, key(&endpoint.host)));
        clauses.extend(keyed.filter(|(.., key)| wanted(key)).map(|(target, endpoint, key)| {
            Clause::new(rule, role, target, key, all([endpoint_matches(endpoint, host_role), rest.clone()]))
        }));
    }
    clauses
}

/// Builds the spaces of connections to a resolved name, in which only a rule on addresses stops a connection.
pub fn resolved<'a>(
    pair: &PolicyPair<'a>,
    budget: &mut Budget,
) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
    let has_blocks = |(_, endpoints, role): (_, &Targets<Endpoint>, _)| {
        blocks(if role == ClauseRole::Grant { &endpoints.except } else { &endpoints.list }).next().is_some()
    };
    let matters = |protocol: &Protocol| {
        pair.policies.iter().flat_map(|policy| rules(policy, *protocol)).any(has_blocks)
    };
    let space = |protocol| {
        let sides = pair.sides(budget, |policy| address_clauses(policy, protocol))?;
        let spell = move |assignment: &Assignment, _: &Clause<'_>| {
            let address = assignment.host(&RequestPart::Address).map(ToString::to_string).unwrap_or_default();
            spell(protocol, assignment).iter().map(|phrase| format!("{phrase} at {address}")).collect()
        };
        Ok(RequestSpace {
            kind: SpaceKind::Resolved,
            ..RequestSpace::new(sides, !address_within(&LOCAL), Box::new(spell))
        })
    };
    [Protocol::Tcp, Protocol::Udp].into_iter().filter(matters).map(space).collect()
}

fn blocks(endpoints: &[Endpoint]) -> impl Iterator<Item = Formula> {
    let blocks = endpoints.iter().filter(|endpoint| matches!(endpoint.host, Host::Block(_)));
    blocks.map(|block| all([address(block.host.clone()), ports(&block.ports)]))
}

fn address(block: Host) -> Formula {
    atom(RequestPart::Address, Atom::Host(block, HostRole::Mention))
}

fn address_within(blocks: &[&str]) -> Formula {
    any(blocks.iter().filter_map(|block| block.parse().ok()).map(|block| address(Host::Block(block))))
}

/// Returns the grants of names, and the restrictions on the addresses that they resolve to. Here the role
/// `Ask` marks a grant's `except` on addresses, which stops only what no other grant lets through.
fn address_clauses(policy: &Policy, protocol: Protocol) -> Vec<Clause<'_>> {
    let is_name =
        |endpoint: &&Endpoint| matches!(endpoint.host, Host::Name(_) | Host::Subdomains(_) | Host::Any);
    let mut clauses = Vec::new();
    let public = !address_within(&PRIVATE);
    let grant = |rule, endpoint: &Endpoint, rest: Formula| {
        let reach = if matches!(endpoint.host, Host::Name(_)) { all([]) } else { public.clone() };
        Clause::new(
            rule,
            ClauseRole::Grant,
            0,
            key(&endpoint.host),
            all([endpoint_matches(endpoint, HostRole::Grant), reach, rest]),
        )
    };
    for (rule, endpoints, role) in rules(policy, protocol).filter(|(.., role)| *role != ClauseRole::Ask) {
        let spared = all([
            program_matches(rule),
            not_excepted(endpoints, |endpoint| endpoint_matches(endpoint, HostRole::Mention)),
        ]);
        let names = endpoints.list.iter().filter(is_name);
        let excepted = any(blocks(&endpoints.except));
        let stop = |formula| Clause::new(rule, ClauseRole::Deny, 0, String::new(), formula);
        if role == ClauseRole::Deny {
            clauses.push(stop(all([any(blocks(&endpoints.list)), spared, !excepted])));
            continue;
        }
        clauses.extend(names.clone().map(|name| grant(rule, name, all([spared.clone(), !excepted.clone()]))));
        if blocks(&endpoints.except).next().is_some() {
            let formula = all([any(names.map(|name| endpoint_matches(name, HostRole::Grant))), excepted]);
            clauses.push(Clause { role: ClauseRole::Ask, ..stop(formula) });
        }
    }
    for (rule, kind, _) in
        roles(policy).filter(|(.., role)| *role == ClauseRole::Grant && protocol == Protocol::Tcp)
    {
        let urls = if let Kind::Web(web) = kind { web.urls.list.as_slice() } else { &[] };
        clauses.extend(
            urls.iter()
                .map(|url| &url.endpoint)
                .filter(is_name)
                .map(|name| grant(rule, name, program_matches(rule))),
        );
    }
    clauses
}
