//! Builds the records of how a request or a connection ended, and of the bytes that it carried.
//!
//! Each follows a record that allowed the request or the connection, so nothing is refused for the sake of one.

use std::fmt::{self, Display};
use std::net::SocketAddr;

use aee_plan::{Dial, Protocol};
use serde::Serialize;
use serde_json::json;

use crate::decision::Decision;
use crate::events::{Audit, ConnectionFields, ConnectionInfo, HttpFields};
use crate::log::ExtraFields;
use crate::ocsf::{Action, Direction, EventType};

// These are the values of OCSF's `status_id`.
const SUCCESS: u8 = 1;
const FAILURE: u8 = 2;

/// OCSF's `traffic` object, in the sandbox's own directions.
#[derive(Clone, Copy, Serialize)]
pub struct Traffic {
    pub bytes_out: u64,
    pub bytes_in: u64,
}

impl Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes out, {} in", self.bytes_out, self.bytes_in)
    }
}

/// What became of an inspected request.
pub struct Response<'a> {
    pub dial: Dial<'a>,
    pub method: &'a str,
    /// The URL has no query.
    pub url: &'a str,
    /// The request, as a policy would spell it.
    pub request: &'a str,
    /// The server's status, or `None` if no reply came.
    pub status: Option<u16>,
    /// The reply came to its end.
    pub is_whole: bool,
    pub traffic: Traffic,
    pub details: ResponseDetails<'a>,
}

/// The fields of `unmapped.aee` that a model call or a push has.
#[derive(Serialize)]
pub struct ResponseDetails<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub tool_calls: &'a [String],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pushed: Vec<PushedRef<'a>>,
}

#[derive(Serialize)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached: u64,
}

#[derive(Serialize)]
pub struct PushedRef<'a> {
    #[serde(rename = "ref")]
    pub name: &'a str,
    pub old: &'a str,
    pub new: &'a str,
}

/// The fields of a record that allowed something, and those that its end adds.
#[derive(Serialize)]
struct OutcomeFields<F> {
    #[serde(flatten)]
    subject: F,
    #[serde(skip_serializing_if = "Option::is_none")]
    http_response: Option<HttpResponse>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status_id: Option<u8>,
    traffic: Traffic,
}

#[derive(Serialize)]
struct HttpResponse {
    code: u16,
}

impl Audit {
    pub fn response(&self, response: &Response<'_>) {
        let Some(log) = &self.log else { return };
        let Response { dial, method, url, request, status, is_whole, traffic, ref details } = *response;
        let message = &match status {
            Some(status) if is_whole => format!("{request} got status {status}: {traffic}"),
            Some(status) => format!("{request} got status {status}, and broke off: {traffic}"),
            None => format!("{request} got no reply: {traffic}"),
        };
        let fields = OutcomeFields {
            subject: HttpFields::new(dial, method, url),
            http_response: status.map(|code| HttpResponse { code }),
            status_id: Some(if is_whole { SUCCESS } else { FAILURE }),
            traffic,
        };
        let decision =
            Decision { action: Action::Observed, request: request.to_owned(), rule: None, message };
        let extra = ExtraFields { response: Some(details), ..ExtraFields::default() };
        log.write(EventType::of_request(method), &decision, &fields, extra);
    }

    /// Records the end of an outward connection that was not inspected.
    pub fn closed(&self, dial: Dial<'_>, traffic: Traffic) {
        self.write_closing(dial.to_string(), ConnectionFields::outbound(dial), traffic);
    }

    /// Records the end of a connection from `peer` to the sandbox's server on `port`.
    pub fn inbound_closed(&self, peer: SocketAddr, port: u16, traffic: Traffic) {
        let subject = json!({
            "src_endpoint": { "ip": peer.ip(), "port": peer.port() },
            "dst_endpoint": { "hostname": "localhost", "port": port },
            "connection_info": ConnectionInfo::new(Protocol::Tcp, Direction::Inbound),
        });
        self.write_closing(format!("listen {port}"), subject, traffic);
    }

    fn write_closing(&self, request: String, subject: impl Serialize, traffic: Traffic) {
        let Some(log) = &self.log else { return };
        let message = &format!("{request} closed: {traffic}");
        let fields = OutcomeFields { subject, http_response: None, status_id: None, traffic };
        let decision = Decision { action: Action::Observed, request, rule: None, message };
        log.write(EventType::CLOSE_CONNECTION, &decision, &fields, ExtraFields::default());
    }
}
