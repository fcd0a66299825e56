//! Defines a plan's network rules. `table` decides connections by them, and `maps` compiles them for eBPF.

mod maps;
mod table;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::maps::{Maps, Mark, PortSpan, TooLarge};
pub use self::table::{Caller, Dial, Scope, Table, Verdict};
use crate::{Effect, Host, Labels, Origin, Protocol, WebRule};

/// `localhost` in a rule stands for these addresses.
pub const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// The sandbox is given this resolver. 198.18.0.0/15 is reserved for benchmarks, so no real host is there.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The made-up addresses of names come from the /16 and the /64 that start here.
///
/// Tools that guard against private addresses refuse every reserved range, so these count as public. No
/// service is there: 28.0.0.0/8 serves networks that the internet does not reach, and no address in 3000::/5
/// has been given out.
pub const NAME_BLOCKS: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(28, 174, 0, 0), Ipv6Addr::new(0x31ae, 0xe000, 0, 1, 0, 0, 0, 0));

/// A plan's rules on connections, listening ports and inspected requests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub connect: Vec<ConnectRule>,
    pub listen: Vec<ListenRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inspect: Vec<WebRule>,
    /// These are the MCP rules that name servers, and no URL.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stdio: Vec<WebRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<crate::Route>,
    /// What one of these matches waits for approval. Each is also among the other rules as an allow.
    #[serde(default, skip_serializing_if = "Watchlist::is_empty")]
    pub ask: Watchlist,
    /// What one of these matches gives the sandbox a label.
    #[serde(default, skip_serializing_if = "Watchlist::is_empty")]
    pub label_sources: Watchlist,
    /// The labels for which `Plan::holding` has chosen these rules.
    #[serde(skip)]
    pub held: Labels,
}

/// Rules that pick out requests for something other than a denial. Each has the form of a deny, so that doubt
/// counts as a match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Watchlist {
    pub connect: Vec<ConnectRule>,
    pub inspect: Vec<WebRule>,
    pub stdio: Vec<WebRule>,
}

impl Watchlist {
    pub fn is_empty(&self) -> bool {
        self.origins().next().is_none()
    }

    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.connect.iter().map(|rule| &rule.origin).chain(self.requests().map(|rule| &rule.origin))
    }

    /// Returns the rules on inspected requests, of either transport.
    pub fn requests(&self) -> impl Iterator<Item = &WebRule> {
        self.inspect.iter().chain(&self.stdio)
    }
}

/// An `allow connect` or a `deny connect`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConnectRule {
    pub origin: Origin,
    pub effect: Effect,
    pub protocol: Protocol,
    pub endpoints: Vec<Endpoint>,
    pub except: Vec<Endpoint>,
    /// The rule applies only to these programs, or to every program if the list is empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by: Vec<String>,
}

/// An `allow listen` or a `deny listen`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListenRule {
    pub origin: Origin,
    pub effect: Effect,
    pub ports: Vec<Ports>,
    pub except: Vec<Ports>,
}

/// A pattern for hosts, with a range of ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub host: Host,
    pub ports: Ports,
}

/// A range of ports, from the first to the last inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ports(pub u16, pub u16);

impl Ports {
    pub fn contains(self, port: u16) -> bool {
        self.0 <= port && port <= self.1
    }
}

impl Network {
    /// Returns the ports to open on the host's loopback, each with a rule that opens it.
    pub fn listening(&self) -> BTreeMap<u16, &Origin> {
        let spares = |rule: &ListenRule, port: u16| rule.except.iter().any(|range| range.contains(port));
        let ranges = |effect| {
            let rules = self.listen.iter().filter(move |rule| rule.effect == effect);
            rules.flat_map(|rule| rule.ports.iter().map(move |range| (rule, range.0..=range.1)))
        };
        let mut open = BTreeMap::new();
        for (rule, range) in ranges(Effect::Allow) {
            open.extend(range.filter(|port| !spares(rule, *port)).map(|port| (port, &rule.origin)));
        }
        for (rule, range) in ranges(Effect::Deny) {
            open.extract_if(range, |port, _| !spares(rule, *port)).for_each(drop);
        }
        open
    }

    /// Returns the connections that the gateway may make for requests that an inspected rule allows.
    pub fn gates(&self) -> impl Iterator<Item = ConnectRule> {
        self.inspect.iter().filter(|rule| rule.effect == Effect::Allow).map(|rule| ConnectRule {
            origin: rule.origin.clone(),
            effect: Effect::Allow,
            protocol: Protocol::Tcp,
            endpoints: rule.urls.iter().chain(&rule.files).map(|url| url.endpoint.clone()).collect(),
            except: Vec::new(),
            by: Vec::new(),
        })
    }

    /// Returns the parts of loopback that lead to the host's, and not to the sandbox's own.
    pub fn host_loopback(&self) -> Vec<(Protocol, IpNet, Ports)> {
        let mut opened = Vec::new();
        let gates: Vec<_> = self.gates().collect();
        for rule in self.connect.iter().filter(|rule| rule.effect == Effect::Allow).chain(&gates) {
            for Endpoint { host, ports } in &rule.endpoints {
                let blocks = match host {
                    Host::Localhost => LOCALHOST.map(IpNet::from).to_vec(),
                    Host::Block(block) if block.network().is_loopback() => vec![*block],
                    _ => continue,
                };
                opened.extend(blocks.into_iter().map(|block| (rule.protocol, block, *ports)));
            }
        }
        opened.sort();
        opened.dedup();
        opened
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == self.1 { write!(f, "{}", self.0) } else { write!(f, "{}-{}", self.0, self.1) }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            Host::Block(block) => {
                let address = if block.addr().is_ipv6() {
                    format!("[{}]", block.addr())
                } else {
                    block.addr().to_string()
                };
                if block.prefix_len() == block.max_prefix_len() {
                    address
                } else {
                    format!("{address}/{}", block.prefix_len())
                }
            }
            named => named.to_string(),
        };
        write!(f, "\"{host}:{}\"", self.ports)
    }
}
