//! Works out a NetworkPolicy's egress rules, which are a coarse second barrier around the shim.

use std::collections::BTreeSet;

use aee_lang::{Effect, Endpoint, Host, Kind, Policy, Ports, Protocol, Rule};
use ipnet::IpNet;
use serde_json::{Map, Value, json};

const DNS_PORT: u16 = 53;

/// Returns each endpoint that a rule names, with its protocol and the rule's exceptions.
pub fn destinations(rule: &Rule) -> Vec<(Protocol, &Endpoint, &[Endpoint])> {
    match &rule.kind {
        Kind::Connect { protocol, endpoints } => {
            endpoints.list.iter().map(|end| (*protocol, end, &endpoints.except[..])).collect()
        }
        Kind::Web(web) => web
            .urls
            .list
            .iter()
            .chain(&web.files)
            .map(|url| (Protocol::Tcp, &url.endpoint, &[][..]))
            .collect(),
        Kind::Route(route) => vec![(Protocol::Tcp, &route.to.endpoint, &[])],
        _ => Vec::new(),
    }
}

pub fn is_name(endpoint: &Endpoint) -> bool {
    matches!(endpoint.host, Host::Name(_) | Host::Subdomains(_) | Host::Any)
}

/// Returns the NetworkPolicy's egress rules. A NetworkPolicy cannot match host names, so a name opens its
/// port to any address that is not link-local.
pub fn egress(policy: &Policy) -> Vec<Value> {
    let rules_with = |effect| policy.rules.iter().filter(move |rule| rule.effect == effect);
    let denies = rules_with(Effect::Deny)
        .filter(|rule| rule.by.is_empty() && matches!(rule.kind, Kind::Connect { .. }));
    let denied: Vec<_> = denies.flat_map(destinations).filter(|(.., spared)| spared.is_empty()).collect();
    let blocks = |texts: [&str; 2]| {
        texts.into_iter().filter_map(|text| text.parse::<IpNet>().ok()).collect::<Vec<_>>()
    };
    let later = policy.conditional.iter().filter(|rule| rule.effect == Effect::Allow);
    let mut rules = Vec::new();
    let mut seen = BTreeSet::new();
    let mut needs_dns = false;
    for (protocol, endpoint, excepted) in rules_with(Effect::Allow).chain(later).flat_map(destinations) {
        let Ports { first, last } = endpoint.ports;
        let closed = denied
            .iter()
            .filter(|(denied_protocol, ..)| *denied_protocol == protocol)
            .map(|(_, end, _)| *end)
            .chain(excepted);
        let closed = closed.filter(|end| end.ports.contains(first) && end.ports.contains(last));
        let mut closed: Vec<_> = closed
            .filter_map(|end| if let Host::Block(block) = end.host { Some(block) } else { None })
            .collect();
        let open = match endpoint.host {
            Host::Block(block) if !block.network().is_loopback() => vec![block],
            _ if is_name(endpoint) => {
                closed.extend(blocks(["169.254.0.0/16", "fe80::/10"]));
                blocks(["0.0.0.0/0", "::/0"])
            }
            _ => continue,
        };
        needs_dns |= is_name(endpoint);
        let peer = |block: &IpNet| {
            let except: BTreeSet<_> = closed.iter().filter(|inner| block.contains(*inner)).collect();
            let fields = [("cidr", json!(block))]
                .into_iter()
                .chain((!except.is_empty()).then(|| ("except", json!(except))));
            (!closed.iter().any(|outer| outer.contains(block)))
                .then(|| json!({ "ipBlock": fields.collect::<Value>() }))
        };
        let mut port = Map::from_iter([(
            "protocol".to_owned(),
            json!(if protocol == Protocol::Udp { "UDP" } else { "TCP" }),
        )]);
        if endpoint.ports != Ports::ALL {
            port.insert("port".to_owned(), json!(first));
            if last > first {
                port.insert("endPort".to_owned(), json!(last));
            }
        }
        // An empty `to` would mean everywhere.
        let to: Vec<_> = open.iter().filter_map(peer).collect();
        if !to.is_empty() {
            let rule = json!({ "to": to, "ports": [port] });
            if seen.insert(rule.to_string()) {
                rules.push(rule);
            }
        }
    }
    if needs_dns {
        // The resolver may be a pod, a cache on the node (NodeLocal DNSCache) or the cloud's own. Only a rule
        // with no `to` matches each of those under every network plugin.
        let ports = ["UDP", "TCP"].map(|protocol| json!({ "protocol": protocol, "port": DNS_PORT }));
        rules.push(json!({ "ports": ports }));
    }
    rules
}
