//! The events that the gateway reports to the supervisor, which logs them and tells the user.

use std::io;
use std::net::SocketAddr;

use aee_plan::{Dial, Origin, Quota, Service, Verdict};

use crate::question::Question;

/// Something that the gateway decided or saw.
pub enum Event<'a> {
    /// The rules allowed or denied a connection.
    Decided(Dial<'a>, Verdict<'a>),
    /// The client dialled one name and asked TLS for another, or for none that we could read.
    WrongServerName(Dial<'a>, Option<&'a str>),
    /// The connection was allowed, but the host could not make it.
    Unreachable(Dial<'a>, &'a io::Error),
    /// A connection from the host arrived at a port that `allow listen` opens.
    Inbound {
        port: u16,
        peer: SocketAddr,
        origin: &'a Origin,
    },
    /// A connection was refused, for a reason that no rule could lift.
    Refused(Dial<'a>, &'a str),
    /// A request to a host that no rule names was denied, with this message and this statement to allow it.
    UnnamedHost {
        dial: Dial<'a>,
        rule: Option<&'a Origin>,
        message: &'a str,
        would_allow: Option<&'a str>,
        quiet: bool,
    },
    /// An operation of an inspected request was allowed or denied.
    Request(RequestDecision<'a>),
    /// An inspected request that was sent has ended, with or without a whole reply.
    Response(RequestOutcome<'a>),
    /// A connection or flow that was relayed as it is has ended.
    Closed(Dial<'a>, Traffic),
    /// A connection from the host has ended.
    InboundClosed {
        port: u16,
        peer: SocketAddr,
        traffic: Traffic,
    },
    /// An operation of a message to or from a server that `aee-shim mcp` runs was decided. It is allowed if
    /// it has no refusal.
    Message {
        server: &'a str,
        request: &'a str,
        rule: Option<&'a Origin>,
        refusal: Option<&'a str>,
    },
    /// A server has listed a tool or a prompt that its first list did not have.
    Appeared {
        server: &'a str,
        request: &'a str,
    },
    /// Something was not sent, because it would pass `limit upload` or `limit tokens`.
    OverLimit(Quota, &'a Origin),
    /// A request waits for approval under this ID.
    Held(u64, &'a Question),
    /// The client has stopped waiting for the request with this ID.
    Withdrawn(u64, &'a Question),
    /// A connection needed approval, and did not get it for this reason.
    Unapproved(Dial<'a>, &'a Origin, &'a str),
    Seen(Seen<'a>),
    /// The repository at this URL says that its branches are at these commits. The client has not heard yet.
    Branches(&'a str, &'a [String]),
    /// A push of these commits is about to be sent.
    Pushing(&'a [String]),
    /// A message for the user.
    Notice(String),
}

/// A request that was allowed while a policy is being learnt.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    /// The HTTP method, or `WEBSOCKET`.
    pub method: &'a str,
    /// The scheme, host and port.
    pub site: &'a str,
    /// The names in the path, decoded.
    pub path: &'a [String],
    pub headers: &'a http::HeaderMap,
    /// What the protocols make of the request. Each entry is a service, the URL of its target, and a name
    /// such as a ref.
    pub operations: &'a [(Service, String, Option<String>)],
}

/// The decision on one operation of an inspected request.
#[derive(Clone, Copy)]
pub struct RequestDecision<'a> {
    pub dial: Dial<'a>,
    pub method: &'a str,
    /// The request's URL, without the query.
    pub url: &'a str,
    /// The operation, as a policy spells it.
    pub request: &'a str,
    pub rule: Option<&'a Origin>,
    /// The message of the denial, or `None` if the operation is allowed.
    pub refusal: Option<&'a str>,
    /// The statement that would allow an operation that no rule decides.
    pub would_allow: Option<&'a str>,
    /// The user need not hear of the refusal.
    pub quiet: bool,
    /// The name of the secret that is sent with the request.
    pub secret: Option<&'a str>,
}

/// The bytes that have left the sandbox, and those that have come in.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub bytes_out: u64,
    pub bytes_in: u64,
}

/// What became of an inspected request. For a routed one, `dial` and `url` are where it really went.
#[derive(Clone, Copy)]
pub struct RequestOutcome<'a> {
    pub dial: Dial<'a>,
    pub method: &'a str,
    /// The URL has no query.
    pub url: &'a str,
    /// The request's first operation, as a policy spells it.
    pub request: &'a str,
    /// The server's status, or `None` if no reply came.
    pub status: Option<u16>,
    /// The reply came to its end.
    pub is_whole: bool,
    pub traffic: Traffic,
    pub model: Option<&'a ModelReply>,
    pub pushed: &'a [PushedRef],
}

/// What a model's reply has said of itself. It holds none of the reply's text.
pub struct ModelReply {
    /// The model that was asked, after any route.
    pub model: String,
    /// This is `None` if the reply reported no usage.
    pub tokens: Option<Tokens>,
    /// The names of the tools that the model has asked for, once for each call.
    pub tool_calls: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached: u64,
}

/// One command of a push, which asks for a ref to be moved between two object IDs.
#[derive(Clone)]
pub struct PushedRef {
    pub name: String,
    pub old: String,
    pub new: String,
}
