//! The URL of a request, decoded, and with every spelling refused that servers disagree on.

use std::fmt;
use std::net::IpAddr;

use aee_plan::{Dial, Host, LOCALHOST, Protocol, Scope};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

pub const HTTP_PORT: u16 = 80;
pub const HTTPS_PORT: u16 = 443;

/// The bytes that are percent-encoded in a path that we send.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'@')
    .remove(b':')
    .remove(b',')
    .remove(b'=');
/// These are a backslash, and the characters that some servers fold into a dot or a slash.
const LOOKALIKES: [char; 6] = ['\\', '\u{2024}', '\u{2025}', '\u{ff0e}', '\u{ff0f}', '\u{ff3c}'];

/// A scheme, host and port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site {
    pub secure: bool,
    /// The host is in lower case, with no final dot and no brackets.
    pub host: String,
    pub port: u16,
    /// The host's address, if it is written as an address or as `localhost`.
    pub address: Option<IpAddr>,
}

impl Site {
    pub fn new(secure: bool, host: &str, port: Option<u16>) -> Self {
        let host = host.strip_suffix('.').unwrap_or(host).trim_matches(['[', ']']).to_ascii_lowercase();
        let address = if host == "localhost" { Some(LOCALHOST[0]) } else { host.parse().ok() };
        Self { secure, host, port: port.unwrap_or(usual_port(secure)), address }
    }

    pub fn dial(&self) -> Dial<'_> {
        Dial {
            protocol: Protocol::Tcp,
            port: self.port,
            name: self.address.is_none().then_some(&self.host),
            address: self.address.map(|address| (address, Scope::of(address, false))),
            caller: None,
        }
    }

    /// Compares scheme, host and port. All the ways to write localhost count as one host.
    pub fn is_same_origin(&self, other: &Self) -> bool {
        let local = |site: &Self| site.address.is_some_and(|address| LOCALHOST.contains(&address));
        (self.secure, self.port) == (other.secure, other.port)
            && (self.host == other.host || (local(self) && local(other)))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.secure { "https://" } else { "http://" })?;
        if self.host.contains(':') { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        if self.port == usual_port(self.secure) { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}

fn usual_port(secure: bool) -> u16 {
    if secure { HTTPS_PORT } else { HTTP_PORT }
}

/// What is wrong with a path. The text follows "it has a path with ".
#[derive(Debug, thiserror::Error)]
pub enum BadPath {
    #[error("no leading slash")]
    NoLeadingSlash,
    #[error("a doubled slash")]
    DoubledSlash,
    #[error("an escape that is not valid")]
    InvalidEscape,
    #[error("a dot segment")]
    DotSegment,
    #[error("a backslash, a control character or a lookalike of a dot or slash")]
    SuspectCharacter,
    #[error("a double encoding")]
    DoubleEncoding,
}

/// Returns what is in a decoded name that would make some server read it as more than a name.
pub fn ambiguity(name: &str) -> Option<BadPath> {
    if matches!(name.split(';').next().unwrap_or(name).trim(), "." | "..") {
        Some(BadPath::DotSegment)
    } else if name.contains(|c: char| c.is_control() || LOOKALIKES.contains(&c)) {
        Some(BadPath::SuspectCharacter)
    } else {
        percent_decode_str(name).ne(name.bytes()).then_some(BadPath::DoubleEncoding)
    }
}

/// A URL without its query.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Location {
    pub site: Site,
    /// The names in the path, decoded. A final slash leaves an empty name.
    pub path: Vec<String>,
}

impl Location {
    /// Decodes the path `raw`. The error says what is wrong with it.
    pub fn new(site: Site, raw: &str) -> Result<Self, BadPath> {
        let decode = |name: &str| {
            let escapes_valid = name
                .split('%')
                .skip(1)
                .all(|rest| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2);
            let decoded = percent_decode_str(name).decode_utf8().ok().filter(|_| escapes_valid);
            decoded.map(String::from).ok_or(BadPath::InvalidEscape)
        };
        let names = raw.strip_prefix('/').ok_or(BadPath::NoLeadingSlash)?.split('/');
        let location = Self { site, path: names.map(decode).collect::<Result<_, _>>()? };
        let names = location.names();
        for (position, name) in (1..).zip(&names) {
            let bare = name.split(';').next().unwrap_or(name);
            if let Some(what) = ambiguity(name) {
                return Err(what);
            } else if bare.is_empty() && position < names.len() {
                return Err(BadPath::DoubledSlash);
            }
        }
        Ok(location)
    }

    /// Returns the location of a link in a reply, if it is an HTTP URL with an acceptable path.
    pub fn from_link(url: &url::Url) -> Option<Self> {
        let secure = ["http", "https"].iter().position(|scheme| *scheme == url.scheme())? == 1;
        Self::new(Site::new(secure, url.host_str()?, url.port()), url.path()).ok()
    }

    /// Returns the location that a rule's URL names, up to the first wildcard in its path. It is `None` if
    /// the host is a wildcard.
    pub fn from_rule(url: &aee_plan::Url) -> Option<Self> {
        let host = match &url.endpoint.host {
            Host::Name(name) => name.clone(),
            Host::Localhost => "localhost".to_owned(),
            Host::Block(block) => block.addr().to_string(),
            Host::Subdomains(_) | Host::Any => return None,
        };
        let path = url.path.iter().map_while(|segment| segment.name().map(str::to_owned)).collect();
        Some(Self { site: Site::new(url.secure, &host, Some(url.endpoint.ports.0)), path })
    }

    /// Returns the names in the path, with an encoded slash taken as a slash.
    pub fn names(&self) -> Vec<&str> {
        self.path.iter().flat_map(|name| name.split('/')).collect()
    }

    /// Returns the names as the most lenient server reads them, in lower case, and whether the path has
    /// exactly those names but for case.
    pub fn lenient_names(&self) -> (Vec<String>, bool) {
        let plain =
            |name: &String| name.split([';', '?', '#']).take(1).collect::<String>().to_ascii_lowercase();
        let names: Vec<_> = self.ancestor(0).path.iter().map(plain).collect();
        let is_exact = self.path.iter().map(String::len).eq(names.iter().map(String::len));
        (names, is_exact)
    }

    /// Returns the location without a final slash.
    pub fn trimmed(&self) -> Self {
        let mut trimmed = self.clone();
        trimmed.path.pop_if(|last| last.is_empty());
        trimmed
    }

    /// Returns the location without a final slash and its last `count` names. An encoded slash is taken as a
    /// slash.
    pub fn ancestor(&self, count: usize) -> Self {
        let mut above = self.at(&self.names()).trimmed();
        above.path.truncate(above.path.len().saturating_sub(count));
        above
    }

    /// Returns another path on the same site.
    pub fn at(&self, path: &[impl AsRef<str>]) -> Self {
        Self { site: self.site.clone(), path: path.iter().map(|name| name.as_ref().to_owned()).collect() }
    }

    pub fn join(&self, tail: &[&str]) -> Self {
        self.at(&self.path.iter().map(String::as_str).chain(tail.iter().copied()).collect::<Vec<_>>())
    }

    /// Returns the path in the one spelling that we send.
    pub fn encoded_path(&self) -> String {
        // The lower-case `%2f` is npm's own spelling of a scope's slash, which some registries insist on.
        self.path
            .iter()
            .map(|name| format!("/{}", utf8_percent_encode(name, ENCODED)).replace("%2F", "%2f"))
            .collect()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.site, self.encoded_path())
    }
}
