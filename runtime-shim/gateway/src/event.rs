//! What the gateway tells the supervisor.

use std::io;
use std::net::SocketAddr;

use aee_plan::{Dial, Origin, Quota, Service, Verdict};

use crate::{Question, inspect};

pub enum Event<'a> {
    Decided(Dial<'a>, Verdict<'a>),
    /// The client dialled one name and asked TLS for another, or for none that we could read.
    WrongServerName(Dial<'a>, Option<&'a str>),
    /// Allowed, but the host could not make the connection.
    Unreachable(Dial<'a>, &'a io::Error),
    Inbound {
        port: u16,
        peer: SocketAddr,
        origin: &'a Origin,
    },
    /// For a reason that no rule could lift.
    Refused(Dial<'a>, &'a str),
    Request(RequestDecision<'a>),
    /// One part of a message to or from a server that `aee-shim mcp` runs. With no refusal, it is allowed.
    Message {
        server: &'a str,
        request: &'a str,
        rule: Option<&'a Origin>,
        refusal: Option<&'a str>,
    },
    /// Something was not sent, for `limit upload` or `limit tokens`.
    OverLimit(Quota, &'a Origin),
    /// It waits for approval under this ID.
    Held(u64, &'a Question),
    /// Whoever sent it has stopped waiting.
    Withdrawn(u64, &'a Question),
    /// It needed approval, and did not get it for this reason.
    Unapproved(Dial<'a>, &'a Origin, &'a str),
    Seen(Seen<'a>),
    /// The repository at this URL says that its branches are at these commits. The client has not heard yet.
    Branches(&'a str, &'a [String]),
    /// A push of these commits is about to be sent.
    Pushing(&'a [String]),
    Notice(String),
}

/// A request that was allowed while a policy is being learnt.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    /// Or `WEBSOCKET`.
    pub method: &'a str,
    /// The scheme, host and port.
    pub site: &'a str,
    /// Decoded.
    pub path: &'a [String],
    pub headers: &'a http::HeaderMap,
    /// What the protocols make of it. Each is a service, the URL of its target, and a name such as a ref.
    pub operations: &'a [(Service, String, Option<String>)],
}

/// One part of an inspected request, and its verdict.
#[derive(Clone, Copy)]
pub struct RequestDecision<'a> {
    pub dial: Dial<'a>,
    pub method: &'a str,
    /// Without the query.
    pub url: &'a str,
    /// As a policy spells it.
    pub request: &'a str,
    pub rule: Option<&'a Origin>,
    /// `None` if it is allowed.
    pub refusal: Option<&'a str>,
    /// The user need not hear of the refusal.
    pub quiet: bool,
    /// The name of the one that goes with it.
    pub secret: Option<&'a str>,
}

impl<'a> RequestDecision<'a> {
    /// Allowed, by no rule and with no secret.
    pub(crate) fn new(
        connection: &'a inspect::Connection,
        method: &'a http::Method,
        url: &'a str,
        request: &'a str,
    ) -> Self {
        let (dial, method) = (connection.target.dial(), method.as_str());
        Self { dial, method, url, request, rule: None, refusal: None, quiet: false, secret: None }
    }
}
