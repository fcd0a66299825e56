//! What a protocol makes of a request: the parts to decide, and the request to send in its place.

use aee_plan::{Service, quote};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode};
use serde_json::{Map, Value};

use super::head::Head;
use crate::location::Location;
use crate::registry::Proof;

/// One thing that a request asks for, as a policy would name it.
#[derive(Clone)]
pub struct Part {
    pub service: Service,
    /// The method of `http`, or the operation of GraphQL.
    pub verb: String,
    /// The repository, endpoint or registry.
    pub target: Location,
    /// The ref, field or package. Without it, this is a handshake.
    pub name: Option<String>,
    /// The attributes that only its service has.
    pub values: Map<String, Value>,
    /// The lockfiles that hold it, as rules spell them.
    pub locked: Vec<String>,
}

impl Part {
    pub fn new(service: Service, target: Location) -> Self {
        Self { service, verb: String::new(), target, name: None, values: Map::new(), locked: Vec::new() }
    }

    pub fn is_opening(&self) -> bool {
        self.name.is_none() && !self.service.names().is_empty()
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} \"{}\"", format!("{} {}", self.service.action(), self.verb).trim_end(), self.target)?;
        self.name.iter().try_for_each(|name| write!(f, " {} {}", self.service.names(), quote(name)))
    }
}

pub struct Claim {
    /// Never empty.
    pub parts: Vec<Part>,
    pub sending: Sending,
    pub dialect: Dialect,
}

pub enum Sending {
    /// The rule admits free text, so the request goes as it came.
    Unchanged,
    Rebuilt(Box<Rebuilt>),
    /// We know what it is about, and cannot vouch for it. It passes only if `http` or `connect` allows it.
    Refused(Refusal),
    /// We cannot tell all that it asks for, so it is also refused wherever a `deny` might apply.
    Unreadable(Refusal),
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
    /// Its reply names LFS transfers.
    pub is_batch: bool,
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
            is_batch: false,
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

    pub fn malformed(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, reason: reason.into() }
    }
}
