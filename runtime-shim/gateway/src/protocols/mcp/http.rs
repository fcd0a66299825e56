//! Reads MCP over streamable HTTP, between a client inside the sandbox and a server outside.
//!
//! The server's replies are filtered too, and the gateway itself answers a server's request that it refuses.

use std::sync::Arc;

use aee_plan::{Effect, Origin, Service, WebRule};
use base64::Engine;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use serde_json::{Map, Value};

use super::replies::{self, FilterOutcome};
use super::{Bounce, ServerGate, listing, requests};
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::body::{Body, MAX_LARGE_BYTES, RequestBody, full};
use crate::inspect::denial::Denial;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::{RequestHead, dashed};
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{Attempt, BoxFuture, Handler, ParsedRequest, Protocol, Sending};
use crate::inspect::{Connection, events};
use crate::location::Location;
use crate::protocols::rpc::{self, Message, MessageOutline, RpcFault};
use crate::refusal::{BadReply, Malformed, Refusal};
use crate::{Definitions, Event, RequestDecision, json};

/// One reply can make the gateway send at most this many errors to its server.
const MAX_ERRORS: usize = 64;

pub struct Mcp;

impl Protocol for Mcp {
    fn speaks(&self, service: Service) -> bool {
        service == Service::Mcp
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        Box::pin(async { Vec::from_iter(parse_request(connection, head, request_body).await) })
    }
}

/// An MCP server, as one HTTP request reaches it.
struct RemoteServer {
    connection: Arc<Connection>,
    head: RequestHead,
    server: Operation,
}

/// Returns `None` if no rule names this URL.
async fn parse_request(
    connection: &Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> Option<ParsedRequest> {
    let server = Operation::new(Service::Mcp, head.location.trimmed());
    connection.inspector.authorizer.rules_naming(Service::Mcp, &server.target).first()?;
    let remote = RemoteServer { connection: Arc::clone(connection), head: head.clone(), server };
    let handshake = |sending| ParsedRequest::new(vec![remote.server.clone()], sending, Dialect::TEXT);
    let mut parsed = match head.verb() {
        "GET" | "DELETE" if request_body.is_empty().await.is_ok_and(|is_empty| is_empty) => {
            handshake(remote.without_message())
        }
        _ => {
            let read = request_body.json(head).await.map(rpc::read);
            let operations = read.map(|message| {
                let message = message?;
                check_mirror_headers(&head.headers, &message)
                    .map_err(|error| RpcFault { code: rpc::HEADER_MISMATCH, reason: error.to_string() })?;
                requests::operations(&remote, message)
            });
            rpc::parsed_request(
                &remote.server,
                operations,
                MessageOutline::from_bytes(&request_body.buffered).id(),
                false,
            )
        }
    };
    if let Some((operation, why)) = listing::first_changed(&remote, &parsed.operations) {
        parsed.sending = Sending::Barred(Refusal::forbidden(format!("it uses {operation}, and {why}")));
    }
    // A request that is not MCP, and passes only by a wider rule, gets its reply unfiltered.
    let is_mcp = !matches!(parsed.sending, Sending::Unreadable(_))
        && (head.method != Method::GET || remote.asks_for_stream());
    Some(ParsedRequest { handler: is_mcp.then(|| Arc::new(remote) as _), ..parsed })
}

/// Checks that the `Mcp-*` headers agree with the message, since a proxy or a server may go by them alone.
fn check_mirror_headers(headers: &HeaderMap, message: &Message) -> Result<(), Malformed> {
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
            Some("resources" | "skills") => "uri",
            Some("tasks") => "taskId",
            _ => "name",
        };
        let agrees = match &*dashed(name) {
            "mcp-method" => text().is_some_and(|text| text == method),
            "mcp-name" => text().zip(params.get(subject)).is_some_and(|(text, own)| *own == text),
            // Only the tool's schema says which argument it is.
            name if name.starts_with("mcp-param-") => text()
                .zip(params.get("arguments"))
                .is_some_and(|(text, all)| contains_value(all, &text, text.parse().ok())),
            _ => true,
        };
        if !agrees {
            return Err(Malformed::new(format!("its {name} header does not match its body")));
        }
    }
    Ok(())
}

fn contains_value(value: &Value, text: &str, number: Option<f64>) -> bool {
    match value {
        Value::Object(members) => members.values().any(|inner| contains_value(inner, text, number)),
        Value::String(own) => own == text,
        Value::Number(own) => own.as_f64() == number,
        Value::Bool(own) => text.parse() == Ok(*own),
        Value::Array(_) | Value::Null => false,
    }
}

impl RemoteServer {
    fn asks_for_stream(&self) -> bool {
        self.head.header("accept").to_ascii_lowercase().contains("text/event-stream")
    }

    /// Says how a GET or DELETE without a body is sent. Nothing shows that such a request is MCP, so under a
    /// URL pattern it could read or delete anything.
    fn without_message(&self) -> Sending {
        let urls = self.rules().into_iter().flat_map(|rule| &rule.urls);
        let is_plain = |url: &aee_plan::Url| url.path.iter().all(|segment| segment.name().is_some());
        let is_here = |named: Location| named.path == self.server.target.path;
        match urls.filter(|url| is_plain(url)).any(|url| Location::from_rule(url).is_none_or(is_here)) {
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
}

impl Handler for RemoteServer {
    fn begin<'a>(
        self: Arc<Self>,
        _: &'a Connection,
        _: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>> {
        let reply = ReplyFilter { remote: self, uri: Uri::default(), headers: HeaderMap::new(), errors: 0 };
        Box::pin(async { Ok(Some(Box::new(reply) as _)) })
    }
}

impl ServerGate for RemoteServer {
    fn server(&self) -> &Operation {
        &self.server
    }

    fn rules(&self) -> Vec<&WebRule> {
        let mut rules = self.connection.inspector.authorizer.rules_naming(Service::Mcp, &self.server.target);
        rules.retain(|rule| rule.effect == Effect::Allow);
        rules
    }

    fn decide(&self, operation: &Operation) -> Result<Option<&Origin>, Denial<'_>> {
        let connection = &self.connection;
        let facts = RequestFacts { head: Some(&self.head), body: None, operation };
        let caller = connection.target.caller.as_ref();
        let connect_rule = connection.connect_rule.as_ref();
        match connection.inspector.authorizer.decide(&facts, caller, connect_rule.is_some()) {
            Ruling::Allowed(rules) => Ok(rules.first().map(|rule| &rule.origin).or(connect_rule)),
            ruling => Err(Denial::from_ruling(caller, operation, ruling, &Dialect::TEXT)),
        }
    }

    fn record(&self, request: &str, rule: Option<&Origin>, refusal: Option<&str>) -> bool {
        let url = self.head.location.to_string();
        let decision =
            RequestDecision { rule, refusal, ..self.connection.decision(&self.head.method, &url, request) };
        self.connection.rules.supervisor.record(&Event::Request(decision))
    }

    fn record_appearance(&self, request: &str) -> bool {
        let server = &self.server.server_or_url();
        self.connection.rules.supervisor.record(&Event::Appeared { server, request })
    }

    fn definitions(&self) -> &Definitions {
        &self.connection.inspector.definitions
    }
}

/// Filters the server's reply. It keeps what it needs to answer one of the server's own requests in the
/// client's place.
struct ReplyFilter {
    remote: Arc<RemoteServer>,
    uri: Uri,
    headers: HeaderMap,
    errors: usize,
}

impl Attempt for ReplyFilter {
    /// Keeps the request's URL and headers, less those that are about its own message.
    fn sending(&mut self, request: &Request<Body>) {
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
        self.uri = request.uri().clone();
        self.headers = headers;
    }

    fn reply(
        self: Box<Self>,
        response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>> {
        Box::pin(async {
            if self.remote.head.websocket { Ok(response) } else { self.filter(response).await }
        })
    }
}

impl ReplyFilter {
    async fn filter(mut self, response: Response<Body>) -> Result<Response<Body>, BadReply> {
        if response.headers().get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(BadReply::new("its reply is in an encoding that was not asked for"));
        } else if let Some(session) = response.headers().get("mcp-session-id") {
            self.headers.insert("mcp-session-id", session.clone());
        }
        if events::is_stream(&response) {
            return Ok(events::filter_stream(response, self));
        }
        let (mut parts, body) = response.into_parts();
        let over = |_| BadReply::new(format!("its reply is cut off, or over {} MiB", MAX_LARGE_BYTES >> 20));
        let mut bytes =
            Limited::new(body, MAX_LARGE_BYTES).collect().await.map_err(over)?.to_bytes().to_vec();
        // An error page, or an error of OAuth, is no message.
        let is_page = || match json::parse(&bytes) {
            Ok(Value::Object(members)) => {
                !members.keys().any(|key| ["result", "method"].contains(&&*json::normalized_key(key)))
            }
            _ => !bytes.contains(&b'{'),
        };
        let carries_message = parts.status == StatusCode::OK && self.remote.head.method != Method::DELETE;
        if !bytes.is_empty() && (carries_message || !is_page()) {
            bytes = events::EventFilter::read(&mut self, bytes)
                .ok_or_else(|| BadReply::new("its reply is not an MCP message that may pass"))?;
            parts.headers.remove(header::CONTENT_LENGTH);
            parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        } else if !bytes.is_empty() && !bytes.trim_ascii_start().starts_with(b"{") {
            parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        }
        Ok(Response::from_parts(parts, full(bytes)))
    }

    fn send_to_server(&mut self, error: Vec<u8>) {
        self.errors += 1;
        let mut request = Request::new(full(error));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        let connection = Arc::clone(&self.remote.connection);
        if self.errors <= MAX_ERRORS {
            tokio::spawn(async move { drop(connection.upstream.send(request).await) });
        }
    }
}

impl events::EventFilter for ReplyFilter {
    fn read(&mut self, mut data: Vec<u8>) -> Option<Vec<u8>> {
        json::replace_lone_surrogates(&mut data);
        // An empty event only gives the stream an ID to resume from.
        if data.trim_ascii().is_empty() {
            return Some(data);
        }
        match replies::filter(&*self.remote, &data)
            .map_err(|refused| refused.bounce(&MessageOutline::from_bytes(&data)))
        {
            Ok(FilterOutcome::Unchanged) => Some(data),
            Ok(FilterOutcome::Changed(message)) | Err(Bounce::ToReceiver(message)) => Some(message),
            Err(Bounce::ToSender(error)) => {
                self.send_to_server(error);
                None
            }
            Ok(FilterOutcome::Hidden) | Err(Bounce::Stray(_) | Bounce::Nothing) => None,
        }
    }

    fn overflow(&mut self) {
        self.remote.refuse("server", RpcFault::invalid(format!("it is over {} MiB", MAX_LARGE_BYTES >> 20)));
    }
}
