//! Rules on inspected requests, and secrets.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    CedarPolicy, ConnectRule, Dial, Effect, Endpoint, Host, LOCALHOST, MatchKey, Origin, Pattern, Protocol,
    Segment, Service,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    pub cedar: CedarPolicy,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// Returns the key that says that this pattern, of a rule on `service`, matched.
    pub fn match_key(&self, service: Service) -> MatchKey {
        let pattern = self.text.clone();
        if service == Service::Http { MatchKey::HttpUrl(pattern) } else { MatchKey::ServiceUrl(pattern) }
    }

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

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Name {
    /// As a policy spells it, in quotes.
    pub text: String,
    /// Only a ref or a resource has more than one.
    pub segments: Vec<Segment>,
}

impl Name {
    /// Returns the key that says that this pattern matched.
    pub fn match_key(&self) -> MatchKey {
        MatchKey::Name(self.text.clone())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attribute {
    /// Its name in the context's record for its type.
    pub key: String,
    pub path: Vec<String>,
    pub read: Reading,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub origin: Origin,
    pub name: String,
    pub source: Source,
    /// Holds the placeholder inside.
    pub variable: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Env(String),
    File(Pattern),
    Command(Vec<String>),
}
