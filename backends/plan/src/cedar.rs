//! Defines what the backend that writes Cedar and the gateway that evaluates it must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::files::Pattern;
use crate::text::quote;

/// The Cedar policy by which a `connect` rule covers every request to its host and port.
pub const CONNECT_COVERS: &str =
    "permit (principal, action in Aee::Action::\"http\", resource)\nwhen { context.connect_allowed };\n";

/// One rule in Cedar's syntax. A plan stores it as one text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct CedarPolicy {
    /// The lines that say where the rule was written and why. They decide nothing.
    pub annotations: String,
    /// The `permit` or the `forbid`.
    pub statement: String,
}

impl From<String> for CedarPolicy {
    fn from(mut text: String) -> Self {
        let annotations = text.split_inclusive('\n').take_while(|line| line.starts_with('@'));
        let statement = text.split_off(annotations.map(str::len).sum());
        Self { annotations: text, statement }
    }
}

impl From<CedarPolicy> for String {
    fn from(policy: CedarPolicy) -> Self {
        policy.to_string()
    }
}

impl fmt::Display for CedarPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.annotations, self.statement)
    }
}

/// An entry of the sets `surely` and `possibly` in a request's Cedar context.
///
/// Cedar's `like` cannot tell `*` from `**`, so the gateway matches each pattern itself and passes the keys
/// of those that matched. Stored plans hold these keys as text, so their spelling never changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MatchKey {
    /// The request's own URL matches this pattern of an `http` rule.
    HttpUrl(String),
    /// The repository, endpoint or registry matches this pattern.
    ServiceUrl(String),
    /// The ref, field, package, tool or model matches this pattern.
    Name(String),
    /// The request comes from this entry of a `by`.
    Program(String),
    /// The message is for the MCP server that `aee-shim mcp` runs under this name.
    Server(String),
    /// This lockfile pins the package.
    Locked(Pattern),
    /// A package that matches this pattern needs the one that is asked for.
    NeededBy(String),
    /// The request asks what to show in a list, so a condition counts in its favour.
    Listing,
}

impl fmt::Display for MatchKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HttpUrl(pattern) => write!(f, "http {pattern}"),
            Self::ServiceUrl(pattern) => write!(f, "url {pattern}"),
            Self::Name(pattern) => write!(f, "name {pattern}"),
            Self::Program(program) => write!(f, "by {}", quote(program)),
            Self::Server(server) => write!(f, "server {}", quote(server)),
            Self::Locked(file) => write!(f, "locked {file}"),
            Self::NeededBy(pattern) => write!(f, "needed by {pattern}"),
            Self::Listing => f.write_str("listing"),
        }
    }
}
