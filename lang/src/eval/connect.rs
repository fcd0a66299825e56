//! Defines what `connect` rules mean.
//!
//! A rule on a name does not open every address that the name could resolve to. A local address, or one of
//! the host's own, also needs a rule on the address. So does a private address, unless the name was allowed
//! exactly.

use std::net::{IpAddr, Ipv4Addr};

use super::{Decision, Evaluator, matches_program, representative_ports};
use crate::endpoint::{Endpoint, Host, LOCALHOST, Ports};
use crate::index::peer_keys;
use crate::policy::{Effect, Kind, Peer, Protocol};

/// The well-known NAT64 prefix, `64:ff9b::/96`.
const NAT64_PREFIX: [u16; 6] = [0x64, 0xff9b, 0, 0, 0, 0];

impl<'a> Evaluator<'a> {
    pub(super) fn decide_connect(
        &self,
        protocol: Protocol,
        peer: &Peer,
        ports: Ports,
        by: Option<&str>,
    ) -> Decision<'a> {
        let local = LOCALHOST.map(Peer::Address);
        let is_localhost = matches!(peer, Peer::Name(name) if name == "localhost");
        let peers = if is_localhost { &local } else { std::slice::from_ref(peer) };
        // `localhost` is open where either of its addresses is.
        let either = |port| {
            let each = peers.iter().map(|peer| self.decide_port(protocol, peer, port, by));
            each.min_by_key(|decision| (decision.effect == Effect::Deny, !decision.varies))
        };
        Decision::merge(
            representative_ports(ports, self.candidate_rules(peers.iter().flat_map(peer_keys)))
                .filter_map(either),
        )
    }

    /// Decides a connection to one port of one peer.
    fn decide_port(&self, protocol: Protocol, peer: &Peer, port: u16, by: Option<&str>) -> Decision<'a> {
        let is_name = |host: &Host| matches!(host, Host::Name(_) | Host::Subdomains(_) | Host::Any);
        match *peer {
            Peer::Name(_) => self.apply_connect_rules(protocol, peer, port, by, is_name),
            Peer::Address(address) => self.apply_connect_rules(protocol, peer, port, by, |host| {
                *host == Host::Localhost || block_can_grant(host, address)
            }),
            Peer::Resolved { address, own, .. } => {
                let direct = self.apply_connect_rules(protocol, &Peer::Address(address), port, by, |host| {
                    block_can_grant(host, address)
                });
                let reaches = |host: &Host| {
                    !own && !is_local(address) && (!is_private(address) || matches!(host, Host::Name(_)))
                };
                self.apply_connect_rules(protocol, peer, port, by, |host| {
                    is_name(host) && (reaches(host) || direct.effect == Effect::Allow)
                })
            }
        }
    }

    /// Decides from the `connect` rules that match. A `deny` or an `except` applies if it mentions the peer
    /// at all. An `allow` applies only if `grants` also accepts its host pattern.
    fn apply_connect_rules(
        &self,
        protocol: Protocol,
        peer: &Peer,
        port: u16,
        by: Option<&str>,
        grants: impl Fn(&Host) -> bool,
    ) -> Decision<'a> {
        let (name, address) = match peer {
            Peer::Name(name) => (Some(name), None),
            Peer::Address(address) => (None, Some(address.to_canonical())),
            Peer::Resolved { name, address, .. } => (Some(name), Some(address.to_canonical())),
        };
        let mentions = |endpoint: &Endpoint| {
            endpoint.ports.contains(port)
                && match &endpoint.host {
                    Host::Any => true,
                    Host::Name(exact) => name == Some(exact),
                    Host::Subdomains(parent) => {
                        name.is_some_and(|name| name.ends_with(&format!(".{parent}")))
                    }
                    Host::Localhost => address.is_some_and(|address| LOCALHOST.contains(&address)),
                    Host::Block(block) => address.is_some_and(|address| block.contains(&address)),
                }
        };
        let rules = self.candidate_rules(peer_keys(peer)).filter(|rule| match &rule.kind {
            Kind::Connect { protocol: rule_protocol, endpoints } if *rule_protocol == protocol => {
                endpoints.list.iter().any(|e| mentions(e) && (rule.effect == Effect::Deny || grants(&e.host)))
                    && !endpoints.except.iter().any(mentions)
            }
            _ => false,
        });
        Decision::from_uncertain_rules(rules.map(|rule| (rule, matches_program(rule, by))).collect())
    }
}

/// Whether `host` is a block of a kind that can grant `address`. Only a block inside the loopback range
/// grants a loopback address. No block grants the unspecified address, which is another way to reach
/// loopback.
fn block_can_grant(host: &Host, address: IpAddr) -> bool {
    let address = address.to_canonical();
    let Host::Block(block) = host else { return false };
    !address.is_unspecified() && (!address.is_loopback() || block.network().is_loopback())
}

/// Whether the address is loopback, link-local, multicast or the like. A rule on a name never grants these by
/// itself.
fn is_local(address: IpAddr) -> bool {
    match nat64_target(address) {
        IpAddr::V4(v4) => {
            v4.octets()[0] == 0
                || v4.is_loopback()
                || v4.is_link_local()
                || v4.is_multicast()
                || v4.is_broadcast()
        }
        IpAddr::V6(v6) => {
            v6.is_unspecified() || v6.is_loopback() || v6.is_unicast_link_local() || v6.is_multicast()
        }
    }
}

fn is_private(address: IpAddr) -> bool {
    match nat64_target(address) {
        IpAddr::V4(v4) => v4.is_private() || is_carrier_grade_nat(v4),
        IpAddr::V6(v6) => v6.is_unique_local(),
    }
}

/// Whether the address is in `100.64.0.0/10`.
fn is_carrier_grade_nat(address: Ipv4Addr) -> bool {
    matches!(address.octets(), [100, 64..=127, _, _])
}

/// Returns the IPv4 address that a NAT64 gateway would connect to, or else the address in its canonical form.
fn nat64_target(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.segments().starts_with(&NAT64_PREFIX) => {
            Ipv4Addr::from(v6.to_bits() as u32).into()
        }
        other => other,
    }
}
