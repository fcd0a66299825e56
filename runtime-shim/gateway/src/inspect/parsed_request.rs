//! What a protocol makes of a request: the parts to decide, and the request to send in its place.

use aee_plan::path_variants::{Match, test_name, test_resource};
use aee_plan::{Name, Service, quote};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode};
use serde_json::{Map, Value};

use super::head::Head;
use crate::location::Location;
use crate::registry::Proof;
use crate::rpc::{self, Fault};

/// One thing that a request asks for, as a policy would name it.
#[derive(Clone)]
pub struct Operation {
    pub service: Service,
    /// The method of `http`, the operation of GraphQL or A2A, or the kind of MCP request.
    pub verb: String,
    /// The repository, endpoint or registry.
    pub target: Location,
    /// In its place, the name of a server that `aee-shim mcp` runs.
    pub server: Option<String>,
    /// The ref, field, package, tool, resource, prompt or model. Without it, this is a handshake.
    pub name: Option<String>,
    /// The attributes that only its service has.
    pub values: Map<String, Value>,
    /// Of a request to a model.
    pub body: Option<std::sync::Arc<Value>>,
    /// The lockfiles that hold it, as rules spell them.
    pub locked: Vec<String>,
    /// The question is whether some request for it could be allowed.
    pub listing: bool,
}

impl Operation {
    pub fn new(service: Service, target: Location) -> Self {
        let (verb, server, name, values, body, locked, listing) = Default::default();
        Self { service, verb, target, server, name, values, body, locked, listing }
    }

    pub fn of_server(name: String) -> Self {
        Self { server: Some(name), ..Self::new(Service::Mcp, Location::default()) }
    }

    /// Without what was parsed to decide it, which takes far more memory than the request did.
    pub fn bare(self) -> Self {
        Self { values: Map::new(), body: None, ..self }
    }

    pub fn is_opening(&self) -> bool {
        match self.service.opens_without_verb() {
            true => self.verb.is_empty(),
            false => self.name.is_none() && !self.service.names().is_empty(),
        }
    }

    /// Only a ref and a resource have components.
    pub fn test(&self, pattern: &Name) -> Match {
        let (is_resource, name) = (self.verb == "resource", self.name.iter());
        let components: Vec<_> = name
            .flat_map(|name| name.split(|c| c == '/' && (is_resource || self.service == Service::GitPush)))
            .collect();
        if is_resource {
            test_resource(&pattern.segments, &components)
        } else {
            test_name(&pattern.segments, &components)
        }
    }
}

impl std::fmt::Display for Operation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let target = self.server.clone().unwrap_or_else(|| self.target.to_string());
        if self.service == Service::Mcp {
            f.write_str(format!("mcp \"{target}\" {}", self.verb).trim_end())?;
            return self.name.iter().try_for_each(|name| write!(f, " {}", quote(name)));
        }
        // Whatever else a rule on an agent allows, it allows reading its card.
        let verb = if self.service == Service::A2a && self.is_opening() { "read" } else { &self.verb };
        write!(f, "{} \"{target}\"", format!("{} {verb}", self.service.action()).trim_end())?;
        self.name.iter().try_for_each(|name| write!(f, " {} {}", self.service.names(), quote(name)))
    }
}

pub struct ParsedRequest {
    /// Never empty.
    pub parts: Vec<Operation>,
    pub sending: Sending,
    pub dialect: Dialect,
}

impl ParsedRequest {
    pub fn unreadable(about: Operation, refusal: Refusal, dialect: Dialect) -> Self {
        Self { parts: vec![about], sending: Sending::Unreadable(refusal), dialect }
    }

    /// Of a JSON-RPC message to `about`. The outer error is the body's, and the inner one the message's.
    pub fn of_message(
        about: &Operation,
        parts: Result<Result<Vec<Operation>, Fault>, Refusal>,
        id: Value,
    ) -> Self {
        let (code, refusal) = match parts {
            Ok(Ok(parts)) => {
                return Self {
                    parts,
                    sending: Sending::Unchanged,
                    dialect: Dialect::Rpc(id.into(), rpc::DENIED),
                };
            }
            Ok(Err(Fault { code, reason })) => (code, Refusal::malformed(reason)),
            Err(refusal) => (rpc::INVALID, refusal),
        };
        Self::unreadable(about.clone(), refusal, Dialect::Rpc(id.into(), code))
    }
}

/// What a protocol does to a request and its reply, whichever rule allows it.
pub enum Handling {
    Mcp(Box<crate::mcp::http::Remote>),
    Model(std::sync::Arc<crate::model::Call>),
}

pub enum Sending {
    /// The rule admits free text, so the request goes as it came.
    Unchanged,
    Rebuilt(Box<Rebuilt>),
    /// We know what it is about, and cannot vouch for it. It passes only if `http` or `connect` allows it.
    Refused(Refusal),
    /// We cannot tell all that it asks for, so it is also refused wherever a `deny` might apply.
    Unreadable(Refusal),
    /// Refused whatever the rules say.
    Barred(Refusal),
}

/// Holds nothing but what was checked.
#[derive(Clone)]
pub struct Rebuilt {
    pub method: Method,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    /// `None` to pass the sandbox's own.
    pub body: Option<Bytes>,
    pub secret: Carry,
    /// What the registry's index must confirm first.
    pub proof: Option<Proof>,
    /// The server named its URL, so a signature there is not the sandbox's credential.
    pub has_ticket: bool,
    pub reply: Reply,
    /// The commits that it pushes.
    pub pushed: Vec<String>,
}

/// What is done to the reply of a rebuilt request.
#[derive(Clone)]
pub enum Reply {
    Unchanged,
    /// It names LFS transfers, which get tickets.
    LfsBatch,
    /// It lists more locks than the client asked for.
    LfsLocks(crate::git::locks::Filter),
    /// It lists refs, perhaps more than these prefixes match.
    Refs(Option<std::sync::Arc<crate::git::refs::Prefixes>>),
}

/// Whether the rule's secret goes with a rebuilt request.
#[derive(Clone, Copy, PartialEq)]
pub enum Carry {
    Always,
    /// To a download host: only where the placeholder stands.
    IfPresented,
    Never,
}

impl Rebuilt {
    pub fn new(head: &Head, path: String, agent: &'static str, accept: &'static str) -> Self {
        let (method, headers, body) = (head.method.clone(), HeaderMap::new(), Some(Bytes::new()));
        let rebuilt = Self {
            method,
            path,
            headers,
            body,
            secret: Carry::Always,
            proof: None,
            has_ticket: false,
            reply: Reply::Unchanged,
            pushed: Vec::new(),
        };
        let rebuilt = rebuilt.with(header::USER_AGENT, agent).with(header::ACCEPT, accept);
        if head.accepts_gzip() { rebuilt.with(header::ACCEPT_ENCODING, "gzip") } else { rebuilt }
    }

    pub fn with(mut self, name: HeaderName, value: &'static str) -> Self {
        self.headers.insert(name, HeaderValue::from_static(value));
        self
    }
}

impl From<Rebuilt> for Sending {
    fn from(rebuilt: Rebuilt) -> Self {
        Self::Rebuilt(Box::new(rebuilt))
    }
}

/// The form in which the client shows a denial to its user.
#[derive(Clone, Default)]
pub enum Dialect {
    #[default]
    Text,
    Json,
    /// With the request's ID, and the error's code.
    Rpc(Box<Value>, i64),
    /// The same, for a client that reads only a stream.
    Event(Box<Value>, i64),
    /// As the model APIs word an error.
    Api,
    /// As A2A's REST binding does.
    Status,
    Push(crate::git::Report),
}

#[derive(Clone)]
pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
}

impl Refusal {
    pub fn forbidden(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::FORBIDDEN, reason: reason.into() }
    }

    /// For a request that is rebuilt. Without its query it would be a different one.
    pub fn unsent_query() -> Self {
        Self::forbidden("it has a query, which is free text that this rule does not send")
    }

    pub fn malformed(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, reason: reason.into() }
    }
}
