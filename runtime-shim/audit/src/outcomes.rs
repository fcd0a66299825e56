//! Builds the records of how a request or a connection ended, and of the bytes that it carried.
//!
//! Each follows a record that allowed the request or the connection, so nothing is refused for the sake of one.

use std::fmt::{self, Display};
use std::net::SocketAddr;

use aee_plan::{Dial, Protocol};
use serde::Serialize;
use serde_json::json;

use crate::budget::BudgetKind;
use crate::decision::Decision;
use crate::events::{Audit, ConnectionFields, ConnectionInfo, HttpFields};
use crate::log::{ExtraFields, Log};
use crate::ocsf::{Action, Direction, EventType};
use crate::response_details::ResponseDetails;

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
        write_outcome(log, EventType::of_request(method), &decision, &fields, extra);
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
        write_outcome(log, EventType::CLOSE_CONNECTION, &decision, &fields, ExtraFields::default());
    }
}

/// Writes a record if the budget has room. Recent records need no budget for these, since they are rotated, and
/// each of these follows an allowed request's record.
fn write_outcome(
    log: &Log,
    event: EventType,
    decision: &Decision<'_>,
    fields: &impl Serialize,
    extra: ExtraFields<'_>,
) {
    let budget = log.is_requested.then_some(BudgetKind::Outcomes);
    if budget.is_none_or(|kind| log.admit(kind)) {
        log.write(event, decision, fields, ExtraFields { budget, ..extra });
    }
}
