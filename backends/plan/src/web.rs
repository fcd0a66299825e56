//! Defines a plan's rules on inspected requests, and its routes.
//!
//! A rule is decided by its Cedar policy. Its patterns are here so that the gateway can match them for Cedar.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    CedarPolicy, ConnectRule, Dial, Effect, Endpoint, Host, LOCALHOST, MatchKey, Origin, Pattern, Protocol,
    Segment, Service,
};

/// A rule on requests that the gateway, or the relay of `aee-shim mcp`, inspects.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebRule {
    pub origin: Origin,
    pub effect: Effect,
    pub service: Service,
    /// These are HTTP methods, GraphQL or A2A operations, or kinds of MCP request.
    pub verbs: Vec<String>,
    pub urls: Vec<Url>,
    pub except: Vec<Url>,
    /// A rule on stdio servers has no URLs, and lists the names that are given to `aee-shim mcp` here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<String>,
    /// These are refs, fields, packages, tools, resources, prompts or models. An empty list stands for all.
    pub names: Vec<Name>,
    pub except_names: Vec<Name>,
    /// The service may keep its files at these URLs.
    pub files: Vec<Url>,
    /// A package must be pinned by one of these lockfiles, if there are any.
    pub locked: Vec<Pattern>,
    /// A version must have been published at least this many milliseconds ago.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub older_ms: Option<u64>,
    /// The rule also allows the packages that those in `names` need.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub transitive: bool,
    pub by: Vec<String>,
    pub with: Option<String>,
    /// These secrets are sent too, each where a request has its placeholder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_with: Vec<String>,
    /// The rule's `when` reads these attributes.
    pub attributes: Vec<Attribute>,
    /// This decides the rule. The other fields tell the gateway what to put in the request's context.
    pub cedar: CedarPolicy,
}

/// A `route`, which sends the requests for some models to another API.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub origin: Origin,
    pub models: Vec<Name>,
    pub except: Vec<Name>,
    pub to: Url,
    /// The model has this name at the other API, if its name there differs.
    pub model: Option<String>,
    pub with: Option<String>,
}

impl Route {
    /// Returns the connection that the gateway, and never the sandbox, may make for the route.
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

/// A pattern for URLs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Url {
    /// This is the pattern as a policy spells it, in quotes.
    pub text: String,
    pub secure: bool,
    pub endpoint: Endpoint,
    /// The names are percent-decoded. A final slash leaves an empty name.
    pub path: Vec<Segment>,
}

impl Url {
    /// Returns the key that says that this pattern, of a rule on `service`, matched.
    pub fn match_key(&self, service: Service) -> MatchKey {
        let pattern = self.text.clone();
        if service == Service::Http { MatchKey::HttpUrl(pattern) } else { MatchKey::ServiceUrl(pattern) }
    }

    /// Returns whether the pattern's host and port match this connection's. In an allow, `*` matches no bare
    /// address.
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

/// A pattern for a ref, field, package, tool, resource, prompt or model.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Name {
    /// This is the pattern as a policy spells it, in quotes.
    pub text: String,
    /// Only a ref, an object or a resource has more than one segment.
    pub segments: Vec<Segment>,
}

impl Name {
    /// Returns the key that says that this pattern matched.
    pub fn match_key(&self) -> MatchKey {
        MatchKey::Name(self.text.clone())
    }
}

/// A part of a request that a `when` reads, and that the gateway must put in the Cedar context.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attribute {
    /// The attribute has this name in the context's record for its type.
    pub key: String,
    pub path: Vec<String>,
    pub read: Reading,
}

/// How an attribute is read: as a value of one type, or as the answer to a test.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    String,
    Integer,
    Boolean,
    /// The value is whether the attribute is present.
    Exists,
    /// The value is whether the attribute is a path under this one, or a list of such paths.
    Under(Pattern),
}

impl Reading {
    /// Returns the name of the context's record that holds such a value.
    pub fn record(&self) -> &'static str {
        match self {
            Self::String => "strings",
            Self::Integer => "integers",
            Self::Boolean | Self::Exists | Self::Under(_) => "booleans",
        }
    }
}
