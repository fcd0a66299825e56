//! Compiles the address rules to the maps that the eBPF programs read.
//!
//! A block leads to a class, and a class marks ranges of ports. A connection collects the marks of every
//! block that holds its address, so no rule is copied into the blocks inside it and the maps grow only with
//! the rules. Exceptions are cut out of their own rule's blocks here.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::Serialize;

use super::{ConnectRule, Endpoint, Host, LOCALHOST, Ports, Protocol};
use crate::{Effect, Plan, Resource};

/// Building the maps may look at this many pairs of a block and a range of ports, in all.
const MAX_WORK: usize = 8_000_000;
const EVERYTHING: [IpNet; 2] = [
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0)),
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0)),
];
/// An allowed block that does not start inside loopback opens none of these, however wide it is.
const LOOPBACK_AND_UNSPECIFIED: [IpNet; 3] = [
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8)),
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 32)),
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 127)),
];

/// The contents of the eBPF maps, which `network.json` also shows.
#[derive(Debug, Default, Serialize)]
pub struct Maps {
    /// Each block maps to its index in `classes`.
    pub ipv4: BTreeMap<Ipv4Net, u32>,
    pub ipv6: BTreeMap<Ipv6Net, u32>,
    /// The spans of a class do not overlap.
    pub classes: Vec<Vec<PortSpan>>,
    /// The host's loopback may reach the sandbox on these TCP ports.
    pub listen: Vec<u16>,
}

/// A range of ports, with the marks that a connection to one of them collects.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct PortSpan {
    pub protocol: Protocol,
    pub ports: Ports,
    pub marks: Vec<Mark>,
}

/// What a rule says about a connection. The connection passes if it collects `Allow` and no `Deny`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Allow = 1,
    Deny = 2,
    /// The gateway must see the connection, for its TLS server name, its program, its requests or its bytes.
    Gateway = 4,
}

/// The rules take too much work to turn into maps.
#[derive(Debug, thiserror::Error)]
#[error("the address rules and their exceptions make more than {MAX_WORK} pieces")]
pub struct TooLarge;

impl Maps {
    pub fn new(plan: &Plan) -> Result<Self, TooLarge> {
        let network = &plan.network;
        let mut builder = MapsBuilder::default();
        for rule in &network.connect {
            builder.add_rule(rule)?;
        }
        for rule in network.gates() {
            builder.add_rule(&rule)?;
        }
        for rule in network.ask.connect.iter().chain(&network.label_sources.connect) {
            for endpoint in &rule.endpoints {
                builder.mark_for_gateway(rule.protocol, endpoint, rule.effect);
            }
        }
        for rule in network.inspect.iter().chain(&network.ask.inspect).chain(&network.label_sources.inspect) {
            for url in rule.urls.iter().chain(&rule.files) {
                builder.mark_for_gateway(Protocol::Tcp, &url.endpoint, rule.effect);
            }
        }
        if plan.limit(Resource::Upload).is_some() {
            let all = Endpoint { host: Host::Any, ports: Ports(1, u16::MAX) };
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                builder.mark_for_gateway(protocol, &all, Effect::Deny);
            }
        }
        let mut maps = Self { listen: network.listening().into_keys().collect(), ..Self::default() };
        let mut class_by_spans = HashMap::new();
        for (block, marked) in builder.blocks {
            let class = *class_by_spans.entry(disjoint_spans(&marked)).or_insert_with_key(|spans| {
                maps.classes.push(spans.clone());
                maps.classes.len() as u32 - 1
            });
            match block {
                IpNet::V4(block) => maps.ipv4.insert(block, class),
                IpNet::V6(block) => maps.ipv6.insert(block, class),
            };
        }
        Ok(maps)
    }

    /// Returns whether the kernel lets a connection go straight to `target`.
    pub fn passes(&self, protocol: Protocol, target: SocketAddr) -> bool {
        let blocks = (0..=Ipv6Addr::BITS as u8)
            .filter_map(|length| IpNet::new(target.ip().to_canonical(), length).ok());
        let classes = blocks.filter_map(|block| match block.trunc() {
            IpNet::V4(block) => self.ipv4.get(&block),
            IpNet::V6(block) => self.ipv6.get(&block),
        });
        let spans = classes.filter_map(|class| self.classes.get(*class as usize)).flatten();
        let matching = spans.filter(|span| span.protocol == protocol && span.ports.contains(target.port()));
        matching.flat_map(|span| &span.marks).max() == Some(&Mark::Allow)
    }

    /// Returns, in order, the TCP ports on which connections to any address go through the gateway.
    pub fn gateway_ports(&self) -> Vec<Ports> {
        let everywhere =
            self.ipv4.get(&Ipv4Net::default()).and_then(|class| self.classes.get(*class as usize));
        let spans = everywhere.into_iter().flatten().filter(|span| span.marks.contains(&Mark::Gateway));
        spans.map(|span| span.ports).collect()
    }
}

type MarkedPorts = (Protocol, Ports, Mark);

#[derive(Default)]
struct MapsBuilder {
    blocks: BTreeMap<IpNet, Vec<MarkedPorts>>,
    work: usize,
}

impl MapsBuilder {
    /// Sends connections to an endpoint through the gateway. A denied name could be at any address, so it
    /// marks them all.
    fn mark_for_gateway(&mut self, protocol: Protocol, Endpoint { host, ports }: &Endpoint, effect: Effect) {
        let blocks = match host {
            Host::Block(_) | Host::Localhost => blocks(host),
            _ if effect == Effect::Deny => EVERYTHING.to_vec(),
            _ => Vec::new(),
        };
        for block in blocks {
            self.blocks.entry(block).or_default().push((protocol, *ports, Mark::Gateway));
        }
    }

    fn add_rule(&mut self, rule: &ConnectRule) -> Result<(), TooLarge> {
        let allows = rule.effect == Effect::Allow;
        let mark = if allows { Mark::Allow } else { Mark::Deny };
        let holes = rule
            .except
            .iter()
            .flat_map(|except| blocks(&except.host).into_iter().map(|block| (block, except.ports)));
        let holes: Vec<_> = holes.collect();
        for endpoint @ Endpoint { host, ports } in &rule.endpoints {
            let by_name = matches!(host, Host::Name(_) | Host::Subdomains(_) | Host::Any);
            if (by_name && rule.protocol == Protocol::Tcp) || !rule.by.is_empty() {
                self.mark_for_gateway(rule.protocol, endpoint, rule.effect);
            }
            // Only the gateway knows the program, so a deny with `by` is left to it.
            let is_left_to_gateway = if allows { by_name } else { !rule.by.is_empty() };
            if is_left_to_gateway {
                continue;
            }
            for block in blocks(host) {
                let mut holes = holes.clone();
                if allows && !block.network().is_loopback() {
                    holes.extend(LOOPBACK_AND_UNSPECIFIED.map(|closed| (closed, *ports)));
                }
                self.mark_except(block, &[*ports], &holes, (rule.protocol, mark))?;
            }
        }
        Ok(())
    }

    /// Marks `ports` of `block` except for `holes`. The block is halved until no hole lies strictly inside
    /// it.
    fn mark_except(
        &mut self,
        block: IpNet,
        ports: &[Ports],
        holes: &[(IpNet, Ports)],
        (protocol, mark): (Protocol, Mark),
    ) -> Result<(), TooLarge> {
        self.work += ports.len() + holes.len();
        if self.work > MAX_WORK {
            return Err(TooLarge);
        }
        let covering = holes.iter().filter(|(hole, _)| hole.contains(&block));
        let ports = subtract_ports(ports, covering.map(|(_, ports)| *ports).collect());
        let Some((Ports(low, _), Ports(_, high))) = ports.first().zip(ports.last()) else { return Ok(()) };
        let is_inside = |(hole, Ports(first, last)): &(IpNet, Ports)| {
            *hole != block && block.contains(hole) && first <= high && low <= last
        };
        let inside: Vec<_> = holes.iter().copied().filter(is_inside).collect();
        if inside.is_empty() {
            self.blocks
                .entry(block)
                .or_default()
                .extend(ports.into_iter().map(|ports| (protocol, ports, mark)));
            return Ok(());
        }
        for half in block.subnets(block.prefix_len() + 1).into_iter().flatten() {
            self.mark_except(half, &ports, &inside, (protocol, mark))?;
        }
        Ok(())
    }
}

/// Returns the addresses that a host stands for. `*` stands for them all, and a name for none.
fn blocks(host: &Host) -> Vec<IpNet> {
    match host {
        Host::Block(block) => vec![block.trunc()],
        Host::Localhost => LOCALHOST.map(IpNet::from).to_vec(),
        Host::Any => EVERYTHING.to_vec(),
        Host::Name(_) | Host::Subdomains(_) => Vec::new(),
    }
}

/// Returns `ports` without `removed`. `ports` must be in order and have no overlap, and the result is so too.
fn subtract_ports(ports: &[Ports], mut removed: Vec<Ports>) -> Vec<Ports> {
    removed.sort();
    let mut removed = removed.into_iter().peekable();
    let mut remaining = Vec::new();
    let mut free_from = 0;
    for &Ports(first, last) in ports {
        let mut keep = |from: u32, until: u32| {
            if from < until {
                remaining.push(Ports(from as u16, (until - 1) as u16));
            }
        };
        free_from = free_from.max(first.into());
        while let Some(hole) = removed.next_if(|hole| hole.0 <= last) {
            keep(free_from, hole.0.into());
            free_from = free_from.max(u32::from(hole.1) + 1);
        }
        keep(free_from, u32::from(last) + 1);
    }
    remaining
}

/// Returns spans that do not overlap, each with every mark that covers it.
fn disjoint_spans(marked: &[MarkedPorts]) -> Vec<PortSpan> {
    let mut edges = BTreeMap::<_, Vec<_>>::new();
    for &(protocol, Ports(first, last), mark) in marked {
        edges.entry((protocol, u32::from(first))).or_default().push((mark, 1));
        edges.entry((protocol, u32::from(last) + 1)).or_default().push((mark, -1));
    }
    let mut open = BTreeMap::<_, i32>::new();
    let mut spans = Vec::<PortSpan>::new();
    for ((&(protocol, first), changes), &(_, next)) in edges.iter().zip(edges.keys().skip(1)) {
        for (mark, change) in changes {
            *open.entry(*mark).or_default() += change;
        }
        open.retain(|_, count| *count > 0);
        if open.is_empty() {
            continue;
        }
        let marks = open.keys().copied().collect();
        let last = (next - 1) as u16;
        match spans.last_mut() {
            Some(span)
                if (span.protocol, u32::from(span.ports.1) + 1, &span.marks) == (protocol, first, &marks) =>
            {
                span.ports.1 = last
            }
            _ => spans.push(PortSpan { protocol, ports: Ports(first as u16, last), marks }),
        }
    }
    spans
}
