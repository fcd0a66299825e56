//! Rules on inspected requests, and secrets.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{ConnectRule, Dial, Effect, Endpoint, Host, LOCALHOST, Origin, Pattern, Protocol, Segment};

/// The Cedar policy by which a `connect` rule covers every request to its host and port.
pub const CONNECT_COVERS: &str =
    "permit (principal, action in Aee::Action::\"http\", resource)\nwhen { context.connect_allowed };\n";

/// In a context's `surely`: the request asks what to show in a list, so a condition counts in its favour.
pub const LISTING: &str = "listing";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Http,
    GitFetch,
    GitPush,
    Graphql,
    Npm,
    Pip,
    Cargo,
    Mcp,
    A2a,
    Model,
}

impl Service {
    pub const ALL: [Self; 10] = [
        Self::Http,
        Self::GitFetch,
        Self::GitPush,
        Self::Graphql,
        Self::Npm,
        Self::Pip,
        Self::Cargo,
        Self::Mcp,
        Self::A2a,
        Self::Model,
    ];

    /// As a policy spells it, and as Cedar names the action.
    pub fn action(self) -> &'static str {
        self.words().0
    }

    /// The modifier that narrows it by name.
    pub fn names(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Http => ("http", ""),
            Self::GitFetch => ("git fetch", ""),
            Self::GitPush => ("git push", "refs"),
            Self::Graphql => ("graphql", "fields"),
            Self::Npm => ("npm install", "packages"),
            Self::Pip => ("pip install", "packages"),
            Self::Cargo => ("cargo fetch", "packages"),
            Self::Mcp => ("mcp", ""),
            Self::A2a => ("a2a", ""),
            Self::Model => ("model", "models"),
        }
    }

    /// Whether a request with no verb is a handshake.
    pub fn opens_without_verb(self) -> bool {
        matches!(self, Self::Mcp | Self::A2a)
    }

    pub fn is_git(self) -> bool {
        matches!(self, Self::GitFetch | Self::GitPush)
    }

    pub fn is_registry(self) -> bool {
        matches!(self, Self::Npm | Self::Pip | Self::Cargo)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebRule {
    pub origin: Origin,
    pub effect: Effect,
    pub service: Service,
    /// HTTP methods, GraphQL or A2A operations, or a kind of MCP request.
    pub verbs: Vec<String>,
    pub urls: Vec<Url>,
    pub except: Vec<Url>,
    /// In place of URLs, the names given to `aee-shim mcp`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<String>,
    /// Refs, fields, packages, tools, resources, prompts or models. Empty for all.
    pub names: Vec<Name>,
    pub except_names: Vec<Name>,
    pub files: Vec<Url>,
    pub locked: Vec<Pattern>,
    pub by: Vec<String>,
    pub with: Option<String>,
    /// What its condition reads.
    pub attributes: Vec<Attribute>,
    /// The rule itself. The rest tells the gateway what to put in the request's context.
    pub cedar: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub origin: Origin,
    pub models: Vec<Name>,
    pub except: Vec<Name>,
    pub to: Url,
    /// The name that the model has there, if another.
    pub model: Option<String>,
    pub with: Option<String>,
}

impl Route {
    /// The connection that the gateway, and never the sandbox, may make for it.
    pub fn gate(&self) -> ConnectRule {
        ConnectRule {
            origin: self.origin.clone(),
            effect: Effect::Allow,
            protocol: Protocol::Tcp,
            endpoints: vec![self.to.endpoint.clone()],
            except: Vec::new(),
            by: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Url {
    /// As a policy spells it, in quotes.
    pub text: String,
    pub secure: bool,
    pub endpoint: Endpoint,
    /// Decoded. A final slash leaves an empty name.
    pub path: Vec<Segment>,
}

impl Url {
    /// Whether its host and port name this connection's. In an allow, `*` names no address.
    pub fn is_at(&self, dial: Dial<'_>, allows: bool) -> bool {
        let address =
            dial.address.filter(|_| dial.name.is_none()).map(|(address, _)| IpAddr::to_canonical(&address));
        self.endpoint.ports.contains(dial.port)
            && match &self.endpoint.host {
                Host::Any => !allows || dial.name.is_some(),
                Host::Name(name) => dial.name == Some(name),
                Host::Subdomains(parent) => dial
                    .name
                    .and_then(|name| name.strip_suffix(parent))
                    .is_some_and(|rest| rest.ends_with('.')),
                Host::Localhost => address.is_some_and(|address| LOCALHOST.contains(&address)),
                Host::Block(block) => address.is_some_and(|address| block.contains(&address)),
            }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Name {
    /// As a policy spells it, in quotes.
    pub text: String,
    /// Only a ref or a resource has more than one.
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attribute {
    /// Its name in the context's record for its type.
    pub key: String,
    pub path: Vec<String>,
    pub read: Reading,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    String,
    Integer,
    Boolean,
    /// Whether it is there.
    Exists,
    /// Whether it is a path under this one.
    Under(Pattern),
}

impl Reading {
    /// The record of the context that holds it.
    pub fn record(&self) -> &'static str {
        match self {
            Self::String => "strings",
            Self::Integer => "integers",
            Self::Boolean | Self::Exists | Self::Under(_) => "booleans",
        }
    }
}

/// Where a secret comes from. Its value is never in a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub origin: Origin,
    pub name: String,
    pub source: Source,
    /// Holds the placeholder inside.
    pub variable: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Env(String),
    File(Pattern),
    Command(Vec<String>),
}
