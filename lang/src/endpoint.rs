//! Parses and compares the `HOST:PORT` targets of network rules.
//!
//! Hosts are normalised as they are parsed: a name is in lower case with no final dot, and an IPv4-mapped
//! IPv6 address becomes its IPv4 address. No name is resolved.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use aee_vocabulary::Host;
use ipnet::{IpNet, Ipv4Net};

use crate::diagnostic::{Code, Diagnostic, Span};

pub(crate) const HTTP_PORT: u16 = 80;
pub(crate) const HTTPS_PORT: u16 = 443;
/// DNS allows this many bytes in one label of a name.
const MAX_LABEL_BYTES: usize = 63;
/// DNS allows this many bytes in a name, without its final dot.
const MAX_NAME_BYTES: usize = 253;
/// The length of the prefix `::ffff:0:0/96`, under which IPv4 addresses are mapped into IPv6.
const IPV4_MAPPED_PREFIX_LEN: u8 = 96;

/// The addresses that `localhost` stands for.
pub(crate) const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// A host pattern with a range of ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: Host,
    pub ports: Ports,
}

/// An inclusive range of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

impl Ports {
    pub const ALL: Self = Self { first: 1, last: u16::MAX };

    pub fn one(port: u16) -> Self {
        Self { first: port, last: port }
    }

    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }

    pub(crate) fn overlap(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    pub(crate) fn parse(text: &str, span: &Span) -> Result<Self, Diagnostic> {
        let port = |text: &str| text.parse::<u16>().ok().filter(|&port| port != 0 && !text.starts_with('+'));
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (port(first), port(last)) {
            _ if text == "*" => Ok(Self::ALL),
            (Some(first), Some(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(Diagnostic::new(
                Code::BadPort,
                span.clone(),
                format!("`{text}` is not a port"),
                "write a number from 1 to 65535, a rising range such as 8000-8100, or *",
            )),
        }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ALL => f.write_str("*"),
            Self { first, last } if first == last => write!(f, "{first}"),
            Self { first, last } => write!(f, "{first}-{last}"),
        }
    }
}

impl Endpoint {
    /// Parses `HOST:PORT`. Unless `needs_port` is set, a missing port means every port.
    pub(crate) fn parse(raw: &str, needs_port: bool, span: &Span) -> Result<Self, Diagnostic> {
        let bad = |message: &str, help: String| Diagnostic::new(Code::BadHost, span.clone(), message, help);
        if let Some((scheme, rest)) = raw.split_once("://") {
            let authority = rest.split('/').next().unwrap_or(rest);
            let default = match scheme {
                _ if authority.contains(':') => "",
                "http" | "ws" => ":80",
                "ssh" => ":22",
                _ => ":443",
            };
            return Err(bad(
                "`connect` takes a host and a port, not a URL",
                format!("write \"{authority}{default}\""),
            ));
        }
        if raw.matches(':').count() > 1 && !raw.starts_with('[') {
            return Err(bad(
                "an IPv6 address goes in brackets",
                "write it like \"[2001:db8::1]:443\"".into(),
            ));
        }
        let (host, port) = match raw.rsplit_once(':') {
            Some((host, port)) if !port.contains(']') => (host, Some(port)),
            _ => (raw, None),
        };
        let parsed = parse_host(host, span)?;
        let ports = match port {
            Some(port) => Ports::parse(port, span)?,
            None if needs_port => {
                let help = format!("write \"{host}:443\", or \"{host}:*\" for every port");
                return Err(Diagnostic::new(Code::BadPort, span.clone(), "the port is missing", help));
            }
            None => Ports::ALL,
        };
        Ok(Self { host: parsed, ports })
    }

    /// Whether an `allow` of this endpoint grants everything that `other` names.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let local = |block: &IpNet| ["127.0.0.1/32", "::1/128"].contains(&block.to_string().as_str());
        self.ports.contains(other.ports.first)
            && self.ports.contains(other.ports.last)
            && match (&self.host, &other.host) {
                (ours, theirs) if ours == theirs => true,
                (Host::Any, Host::Name(_) | Host::Subdomains(_)) => true,
                (Host::Subdomains(parent), Host::Name(name) | Host::Subdomains(name)) => {
                    name.ends_with(&format!(".{parent}"))
                }
                (Host::Block(wide), Host::Block(narrow)) => {
                    wide.contains(narrow) && (wide.network().is_loopback() || !narrow.network().is_loopback())
                }
                (Host::Localhost, Host::Block(block)) | (Host::Block(block), Host::Localhost) => local(block),
                _ => false,
            }
    }

    /// Whether an `allow` of each would grant some host and port in common.
    pub(crate) fn intersects(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|end| Self { host: end.host.clone(), ports: Ports::ALL });
        self.ports.overlap(other.ports) && (ours.covers(&theirs) || theirs.covers(&ours))
    }

    /// Returns false only if no connection matches both. Since a name can resolve to any address, a name may
    /// overlap any block.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let under =
            |name: &str, parent: &str| name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'));
        self.ports.overlap(other.ports)
            && match (&self.host, &other.host) {
                (Host::Name(a), Host::Name(b)) => a == b,
                (Host::Name(a), Host::Subdomains(b)) | (Host::Subdomains(b), Host::Name(a)) => under(a, b),
                (Host::Subdomains(a), Host::Subdomains(b)) => a == b || under(a, b) || under(b, a),
                (Host::Block(a), Host::Block(b)) => a.contains(b) || b.contains(a),
                _ => true,
            }
    }
}

fn parse_host(text: &str, span: &Span) -> Result<Host, Diagnostic> {
    let bad = |message: &str, help: String| Diagnostic::new(Code::BadHost, span.clone(), message, help);
    let address = text.replace(['[', ']'], "");
    if let Ok(block) = address.parse::<IpNet>().or_else(|_| address.parse::<IpAddr>().map(IpNet::from)) {
        if block != block.trunc() {
            let help = format!("write {} for the block, or {} for one address", block.trunc(), block.addr());
            return Err(bad("this block has bits set past its prefix", help));
        }
        return Ok(Host::Block(unmapped(block)));
    }
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let parent = name.strip_prefix("*.");
    let plain = parent.unwrap_or(&name);
    let last = plain.rsplit('.').next().unwrap_or(plain);
    let fits = |label: &str| {
        (1..=MAX_LABEL_BYTES).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    match plain {
        _ if name == "*" => Ok(Host::Any),
        _ if name == "localhost" => Ok(Host::Localhost),
        _ if last == "localhost" => {
            Err(bad("names under localhost all mean localhost", "write localhost".into()))
        }
        _ if !plain.is_ascii() => Err(bad("a host name is written in ASCII", "use its xn-- form".into())),
        _ if plain.contains('*') => {
            Err(bad("`*` can only be a name's whole first label", "write it like *.example.com".into()))
        }
        // Resolvers read names such as 127.1 and 0x7f000001 as addresses.
        _ if last.starts_with("0x")
            || last.bytes().all(|b| b.is_ascii_digit())
            || plain.len() > MAX_NAME_BYTES =>
        {
            Err(not_a_host(span))
        }
        _ if !plain.split('.').all(fits) => Err(not_a_host(span)),
        _ if parent.is_some() => Ok(Host::Subdomains(plain.to_owned())),
        _ => Ok(Host::Name(name)),
    }
}

fn not_a_host(span: &Span) -> Diagnostic {
    let help = "write it like db.example, *.example.com, 192.0.2.7, 10.0.0.0/8 or [2001:db8::1]";
    Diagnostic::new(Code::BadHost, span.clone(), "this is neither a host name nor an address", help)
}

/// `::ffff:a.b.c.d` reaches the IPv4 address, so it is that address.
fn unmapped(block: IpNet) -> IpNet {
    let IpNet::V6(v6) = block else { return block };
    let v4 = Ipv6Addr::to_ipv4_mapped(&v6.addr()).zip(v6.prefix_len().checked_sub(IPV4_MAPPED_PREFIX_LEN));
    v4.and_then(|(address, prefix)| Ipv4Net::new(address, prefix).ok()).map_or(block, IpNet::V4)
}
