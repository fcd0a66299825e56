//! MCP over streamable HTTP: a client inside the sandbox, and a server outside.

use std::sync::Arc;

use aee_plan::{Effect, Origin, Service, WebRule};
use base64::Engine;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use serde_json::{Map, Value};

use super::replies::{self, Passing};
use super::{Bounce, Gate, requests};
use crate::inspect::authorizer::{Facts, Ruling};
use crate::inspect::body::{Body, MAX_LARGE_BYTES, Sent, full};
use crate::inspect::denial::Denial;
use crate::inspect::head::{Head, dashed};
use crate::inspect::parsed_request::{Dialect, Handling, Operation, ParsedRequest, Refusal, Sending};
use crate::inspect::{Connection, events};
use crate::location::Location;
use crate::rpc::{self, Fault, Message, Outline};
use crate::{Event, Judged, json};

/// The headers that mirror the body disagree with it.
pub const MISMATCH: i64 = -32020;
/// Errors that one reply can have us send to its server.
const MAX_ERRORS: usize = 64;

#[derive(Clone)]
pub struct Remote {
    connection: Arc<Connection>,
    head: Head,
    server: Operation,
}

/// `None` if no rule names this URL.
pub async fn claim(
    connection: &Arc<Connection>,
    head: &Head,
    sent: &mut Sent,
) -> Option<(ParsedRequest, Option<Handling>)> {
    let server = Operation::new(Service::Mcp, head.location.trimmed());
    connection.inspector.judge.naming(Service::Mcp, &server.target).first()?;
    let remote = Remote { connection: Arc::clone(connection), head: head.clone(), server };
    let handshake =
        |sending| ParsedRequest { parts: vec![remote.server.clone()], sending, dialect: Dialect::Text };
    let claim = match head.verb() {
        "GET" | "DELETE" if sent.is_empty().await.is_ok_and(|is_empty| is_empty) => {
            handshake(remote.without_message())
        }
        _ => {
            let read = sent.json(head).await.map(rpc::read);
            let parts = read.map(|message| {
                let message = message?;
                mirrors(&head.headers, &message).map_err(|reason| Fault { code: MISMATCH, reason })?;
                requests::parts(&remote, message)
            });
            ParsedRequest::of_message(&remote.server, parts, Outline::of(&sent.read).id())
        }
    };
    // What passes only by a wider rule, and is no MCP, gets its reply as it is.
    let is_mcp = !matches!(claim.sending, Sending::Unreadable(_))
        && (head.method != Method::GET || remote.asks_for_stream());
    Some((claim, is_mcp.then(|| Handling::Mcp(Box::new(remote)))))
}

/// A proxy or a server may go by these headers alone.
fn mirrors(headers: &HeaderMap, message: &Message) -> Result<(), String> {
    let (method, params) = match message {
        Message::Call { method, params, .. } => (method.as_str(), params),
        Message::Answer { .. } => ("", &Map::new()),
    };
    for (name, value) in headers {
        let text = || {
            let text = value.to_str().ok()?;
            let Some(encoded) = text.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?="))
            else {
                return Some(text.to_owned());
            };
            String::from_utf8(base64::engine::general_purpose::STANDARD.decode(encoded).ok()?).ok()
        };
        let subject = match method.split('/').next() {
            Some("resources") => "uri",
            Some("tasks") => "taskId",
            _ => "name",
        };
        let agrees = match &*dashed(name) {
            "mcp-method" => text().is_some_and(|text| text == method),
            "mcp-name" => text().zip(params.get(subject)).is_some_and(|(text, own)| *own == text),
            // Only the tool's schema says which argument it is.
            name if name.starts_with("mcp-param-") => text()
                .zip(params.get("arguments"))
                .is_some_and(|(text, all)| holds(all, &text, text.parse().ok())),
            _ => true,
        };
        if !agrees {
            return Err(format!("its {name} header does not match its body"));
        }
    }
    Ok(())
}

fn holds(value: &Value, text: &str, number: Option<f64>) -> bool {
    match value {
        Value::Object(members) => members.values().any(|inner| holds(inner, text, number)),
        Value::String(own) => own == text,
        Value::Number(own) => own.as_f64() == number,
        Value::Bool(own) => text.parse() == Ok(*own),
        Value::Array(_) | Value::Null => false,
    }
}

impl Remote {
    fn asks_for_stream(&self) -> bool {
        self.head.header("accept").to_ascii_lowercase().contains("text/event-stream")
    }

    /// Nothing shows that such a request is MCP, so under a pattern it could read or delete anything.
    fn without_message(&self) -> Sending {
        let urls = self.rules().into_iter().flat_map(|rule| &rule.urls);
        let is_plain = |url: &aee_plan::Url| url.path.iter().all(|segment| segment.name().is_some());
        let is_here = |named: Location| named.path == self.server.target.path;
        match urls.filter(|url| is_plain(url)).any(|url| Location::of_rule(url).is_none_or(is_here)) {
            _ if self.head.method == Method::GET && !self.asks_for_stream() => {
                Sending::Refused(Refusal::forbidden("a GET to an MCP server must accept text/event-stream"))
            }
            true => Sending::Unchanged,
            false => Sending::Refused(Refusal {
                status: StatusCode::METHOD_NOT_ALLOWED,
                reason: "a GET or DELETE passes only where a rule names the server's whole path".to_owned(),
            }),
        }
    }

    /// Call with the request as it is about to leave.
    pub fn await_reply(&self, request: &Request<Body>) -> Reply {
        let mut headers = request.headers().clone();
        let mirrored: Vec<_> =
            headers.keys().filter(|name| name.as_str().starts_with("mcp-param-")).cloned().collect();
        for name in mirrored.iter().map(|name| name.as_str()).chain([
            "mcp-method",
            "mcp-name",
            "last-event-id",
            "content-length",
        ]) {
            headers.remove(name);
        }
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        Reply { remote: self.clone(), uri: request.uri().clone(), headers, errors: 0 }
    }
}

impl Gate for Remote {
    fn server(&self) -> &Operation {
        &self.server
    }

    fn rules(&self) -> Vec<&WebRule> {
        let mut rules = self.connection.inspector.judge.naming(Service::Mcp, &self.server.target);
        rules.retain(|rule| rule.effect == Effect::Allow);
        rules
    }

    fn decide(&self, part: &Operation) -> Result<Option<&Origin>, Denial<'_>> {
        let (connection, facts) = (&self.connection, Facts { head: Some(&self.head), body: None, part });
        let (caller, covered_by) = (connection.target.caller.as_ref(), connection.covered_by.as_ref());
        match connection.inspector.judge.decide(&facts, caller, covered_by.is_some()) {
            Ruling::Allowed(rules) => Ok(rules.first().map(|rule| &rule.origin).or(covered_by)),
            ruling => Err(Denial::by(caller, part, ruling, &Dialect::Text)),
        }
    }

    fn record(&self, request: &str, rule: Option<&Origin>, refusal: Option<&str>) -> bool {
        let url = self.head.location.to_string();
        let judged =
            Judged { rule, refusal, ..Judged::new(&self.connection, &self.head.method, &url, request) };
        self.connection.shared.supervisor.record(&Event::Request(judged))
    }
}

/// With what it takes to answer one of the server's own requests in the client's place.
pub struct Reply {
    remote: Remote,
    uri: Uri,
    headers: HeaderMap,
    errors: usize,
}

impl Reply {
    /// The error says why the reply cannot be let in.
    pub async fn filter(mut self, response: Response<Body>) -> Result<Response<Body>, String> {
        if response.headers().get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err("its reply is in an encoding that was not asked for".to_owned());
        } else if let Some(session) = response.headers().get("mcp-session-id") {
            self.headers.insert("mcp-session-id", session.clone());
        }
        if events::is_stream(&response) {
            return Ok(events::through(response, self));
        }
        let (mut parts, body) = response.into_parts();
        let over = |_| format!("its reply is cut off, or over {} MiB", MAX_LARGE_BYTES >> 20);
        let mut bytes =
            Limited::new(body, MAX_LARGE_BYTES).collect().await.map_err(over)?.to_bytes().to_vec();
        // An error page, or an error of OAuth, is no message.
        let is_page = || match json::parse(&bytes) {
            Ok(Value::Object(members)) => {
                !members.keys().any(|key| ["result", "method"].contains(&&*json::bare(key)))
            }
            _ => !bytes.contains(&b'{'),
        };
        let carries_message = parts.status == StatusCode::OK && self.remote.head.method != Method::DELETE;
        if !bytes.is_empty() && (carries_message || !is_page()) {
            bytes = events::Reader::read(&mut self, bytes)
                .ok_or("its reply is not an MCP message that may pass")?;
            parts.headers.remove(header::CONTENT_LENGTH);
            parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        } else if !bytes.is_empty() && !bytes.trim_ascii_start().starts_with(b"{") {
            parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        }
        Ok(Response::from_parts(parts, full(bytes)))
    }

    fn tell_server(&mut self, error: Vec<u8>) {
        self.errors += 1;
        let mut request = Request::new(full(error));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.uri.clone());
        *request.headers_mut() = self.headers.clone();
        let connection = Arc::clone(&self.remote.connection);
        if self.errors <= MAX_ERRORS {
            tokio::spawn(async move { drop(connection.upstream.send(request).await) });
        }
    }
}

impl events::Reader for Reply {
    fn read(&mut self, mut data: Vec<u8>) -> Option<Vec<u8>> {
        json::mend(&mut data);
        // An empty event only gives the stream an ID to resume from.
        if data.trim_ascii().is_empty() {
            return Some(data);
        }
        match replies::filter(&self.remote, &data).map_err(|refused| refused.bounce(&Outline::of(&data))) {
            Ok(Passing::Unchanged) => Some(data),
            Ok(Passing::Changed(message)) | Err(Bounce::ToReceiver(message)) => Some(message),
            Err(Bounce::ToSender(error)) => {
                self.tell_server(error);
                None
            }
            Ok(Passing::Hidden) | Err(Bounce::Stray(_) | Bounce::Nothing) => None,
        }
    }

    fn overflow(&mut self) {
        self.remote.refuse("server", Fault::invalid(format!("it is over {} MiB", MAX_LARGE_BYTES >> 20)));
    }
}
