//! Connections.

use aee_lang::{Endpoint, Host, Kind, Policy, Ports, Protocol, Request, Rule, Targets};

use super::{Clause, Pair, Role, Space, Subject, roles, unless};
use crate::logic::{Atom, Budget, Exhausted, Formula, HostRole, Model, Part, all, any, atom};

/// No name reaches these by itself.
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
/// No wildcard does.
const PRIVATE: [&str; 5] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];

pub fn spaces<'a>(pair: &Pair<'a>, budget: &mut Budget) -> Result<Vec<Space<'a>>, Exhausted> {
    let space = |protocol| {
        let sides = pair.sides(budget, |policy| clauses(policy, protocol, |_| true))?;
        Ok(Space::new(sides, all([]), Box::new(move |model, _| spell(protocol, model))))
    };
    [Protocol::Tcp, Protocol::Udp].into_iter().map(space).collect()
}

fn spell(protocol: Protocol, model: &Model) -> Vec<String> {
    let endpoint = endpoint(model);
    let hosts = [endpoint.host.clone(), Host::Block(std::net::IpAddr::from([127, 0, 0, 1]).into())];
    let peers = hosts.into_iter().take(if endpoint.host == Host::Localhost { 2 } else { 1 });
    let peers = peers.filter_map(|host| Endpoint { host, ports: endpoint.ports }.peer());
    peers.map(|peer| made_by(Request::Connect(protocol, peer, endpoint.ports), model)).collect()
}

pub fn endpoint(model: &Model) -> Endpoint {
    let host = model.host(&Part::Host).cloned().unwrap_or(Host::Localhost);
    Endpoint { host, ports: Ports::one(model.number(&Part::Port) as u16) }
}

pub fn made_by(request: Request, model: &Model) -> String {
    match model.text(&Part::Program) {
        "" => request.to_string(),
        program => Request::By(Box::new(request), program.to_owned()).to_string(),
    }
}

pub fn ports(ports: &Ports) -> Formula {
    atom(Part::Port, Atom::Between(ports.first.into(), ports.last.into()))
}

pub fn at(endpoint: &Endpoint, role: HostRole) -> Formula {
    all([atom(Part::Host, Atom::Host(endpoint.host.clone(), role)), ports(&endpoint.ports)])
}

pub fn by(rule: &Rule) -> Formula {
    match rule.by.as_slice() {
        [] => all([]),
        programs => any(programs.iter().map(|program| atom(Part::Program, Atom::Program(program.clone())))),
    }
}

/// Ends in `/` if this is one host, so that a path can follow.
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

fn rules(policy: &Policy, wanted: Protocol) -> impl Iterator<Item = (&Rule, &Targets<Endpoint>, Role)> {
    roles(policy).filter_map(move |(rule, kind, role)| match kind {
        Kind::Connect { protocol, endpoints } if *protocol == wanted => Some((rule, endpoints, role)),
        _ => None,
    })
}

/// For the targets whose keys are `wanted`.
pub fn clauses(policy: &Policy, protocol: Protocol, wanted: impl Fn(&str) -> bool) -> Vec<Clause<'_>> {
    let mut clauses = Vec::new();
    for (rule, endpoints, role) in rules(policy, protocol) {
        let rest = all([by(rule), unless(endpoints, |endpoint| at(endpoint, HostRole::Mention))]);
        let reading = if role == Role::Grant { HostRole::Grant } else { HostRole::Mention };
        let keyed = endpoints
            .list
            .iter()
            .enumerate()
            .map(|(target, endpoint)| (target, endpoint, key(&endpoint.host)));
        clauses.extend(keyed.filter(|(.., key)| wanted(key)).map(|(target, endpoint, key)| {
            Clause::new(rule, role, target, key, all([at(endpoint, reading), rest.clone()]))
        }));
    }
    clauses
}

/// What stops a connection here is a rule on addresses.
pub fn resolved<'a>(pair: &Pair<'a>, budget: &mut Budget) -> Result<Vec<Space<'a>>, Exhausted> {
    let has_blocks = |(_, endpoints, role): (_, &Targets<Endpoint>, _)| {
        blocks(if role == Role::Grant { &endpoints.except } else { &endpoints.list }).next().is_some()
    };
    let matters = |protocol: &Protocol| {
        pair.policies.iter().flat_map(|policy| rules(policy, *protocol)).any(has_blocks)
    };
    let space = |protocol| {
        let sides = pair.sides(budget, |policy| on_addresses(policy, protocol))?;
        let spell = move |model: &Model, _: &Clause<'_>| {
            let address = model.host(&Part::Address).map(ToString::to_string).unwrap_or_default();
            spell(protocol, model).iter().map(|phrase| format!("{phrase} at {address}")).collect()
        };
        Ok(Space { subject: Subject::Resolved, ..Space::new(sides, !within(&LOCAL), Box::new(spell)) })
    };
    [Protocol::Tcp, Protocol::Udp].into_iter().filter(matters).map(space).collect()
}

fn blocks(endpoints: &[Endpoint]) -> impl Iterator<Item = Formula> {
    let blocks = endpoints.iter().filter(|endpoint| matches!(endpoint.host, Host::Block(_)));
    blocks.map(|block| all([address(block.host.clone()), ports(&block.ports)]))
}

fn address(block: Host) -> Formula {
    atom(Part::Address, Atom::Host(block, HostRole::Mention))
}

fn within(blocks: &[&str]) -> Formula {
    any(blocks.iter().filter_map(|block| block.parse().ok()).map(|block| address(Host::Block(block))))
}

fn on_addresses(policy: &Policy, protocol: Protocol) -> Vec<Clause<'_>> {
    let is_name =
        |endpoint: &&Endpoint| matches!(endpoint.host, Host::Name(_) | Host::Subdomains(_) | Host::Any);
    let (mut clauses, public) = (Vec::new(), !within(&PRIVATE));
    let grant = |rule, endpoint: &Endpoint, rest: Formula| {
        let reach = if matches!(endpoint.host, Host::Name(_)) { all([]) } else { public.clone() };
        Clause::new(
            rule,
            Role::Grant,
            0,
            key(&endpoint.host),
            all([at(endpoint, HostRole::Grant), reach, rest]),
        )
    };
    for (rule, endpoints, role) in rules(policy, protocol).filter(|(.., role)| *role != Role::Hold) {
        let spared = all([by(rule), unless(endpoints, |endpoint| at(endpoint, HostRole::Mention))]);
        let (names, excepted) = (endpoints.list.iter().filter(is_name), any(blocks(&endpoints.except)));
        let stop = |formula| Clause::new(rule, Role::Stop, 0, String::new(), formula);
        if role == Role::Stop {
            clauses.push(stop(all([any(blocks(&endpoints.list)), spared, !excepted])));
            continue;
        }
        clauses.extend(names.clone().map(|name| grant(rule, name, all([spared.clone(), !excepted.clone()]))));
        if blocks(&endpoints.except).next().is_some() {
            let formula = all([any(names.map(|name| at(name, HostRole::Grant))), excepted]);
            clauses.push(Clause { role: Role::Hold, ..stop(formula) });
        }
    }
    for (rule, kind, _) in
        roles(policy).filter(|(.., role)| *role == Role::Grant && protocol == Protocol::Tcp)
    {
        let urls = if let Kind::Web(web) = kind { web.urls.list.as_slice() } else { &[] };
        clauses.extend(
            urls.iter().map(|url| &url.endpoint).filter(is_name).map(|name| grant(rule, name, by(rule))),
        );
    }
    clauses
}
