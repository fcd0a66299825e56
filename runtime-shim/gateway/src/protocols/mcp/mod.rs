//! Decides the messages of MCP, from revision 2025-06-18 to 2026-07-28, over any transport.
//!
//! Each message is decided by itself, in both directions, so nothing depends on the revision or on pairing
//! IDs.

pub mod http;
mod lines;
mod listing;
mod pin_client;
mod replies;
mod requests;
mod skills;
pub mod stdio;

use aee_plan::{MatchKey, Origin, WebRule};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use crate::definitions::{Definitions, Kind, Subject};
use crate::inspect::denial::Denial;
use crate::inspect::operation::Operation;
use crate::location::ambiguity;
use crate::protocols::rpc::{self, Message, MessageOutline, MessageRole, RpcFault};
use crate::refusal::Malformed;

/// These methods pass in either direction. A task belongs to a request that was allowed.
const MUTUAL_METHODS: [&str; 6] =
    ["ping", "tasks/cancel", "tasks/get", "tasks/list", "tasks/result", "tasks/update"];
const MUTUAL_NOTIFICATIONS: [&str; 4] = ["cancelled", "progress", "tasks", "tasks/status"];

/// Decides and records the operations on one server, for either transport.
trait ServerGate {
    /// Returns the server's handshake, which the other operations are made from.
    fn server(&self) -> &Operation;
    /// Returns the `allow` rules on this server.
    fn rules(&self) -> Vec<&WebRule>;
    /// Returns the rule that allows the operation, if it needs one.
    fn decide(&self, operation: &Operation) -> Result<Option<&Origin>, Denial<'_>>;
    /// Records a decision. Returns false if there is a log and it could not be written.
    fn record(&self, request: &str, rule: Option<&Origin>, refusal: Option<&str>) -> bool;
    /// Records that a tool or prompt has been added to the server's list. Returns as `record` does.
    fn record_appearance(&self, request: &str) -> bool;
    fn definitions(&self) -> &Definitions;

    fn operation(&self, kind: &str, name: Option<String>, args: Map<String, Value>) -> Operation {
        let values = Map::from_iter([("args".to_owned(), args.into())]);
        let server = self.server().server_or_url();
        let subject =
            kind_of(kind).zip(name.as_deref()).map(|(kind, name)| Subject { server: &server, kind, name });
        let locks = self.definitions().locks_for_use(subject.as_slice());
        let operation = Operation { verb: kind.to_owned(), name, values, ..self.server().clone() };
        locks.into_iter().fold(operation, Operation::matching)
    }

    /// Returns the operation that reads the resource at `uri`.
    fn reading(&self, uri: &str) -> Result<Operation, Malformed> {
        let args = Map::from_iter([("uri".to_owned(), uri.into())]);
        Ok(self.operation("resource", Some(normalize_uri(uri)?), args))
    }

    /// Whether a list may show this resource, because some request for it could be allowed.
    fn is_listed(&self, name: &str) -> bool {
        self.decide(
            &self.operation("resource", Some(name.to_owned()), Map::new()).matching(MatchKey::Listing),
        )
        .is_ok()
    }

    /// Decides each operation. Records the first denial, or else that all are allowed.
    fn admit(&self, operations: &[Operation]) -> Result<(), RefusedMessage> {
        let rules: Result<Vec<_>, _> = operations.iter().map(|operation| self.decide(operation)).collect();
        let rules = rules.map_err(|denial| {
            let message = denial.to_string();
            self.record(&denial.request, denial.rule, Some(&message));
            RefusedMessage { code: rpc::DENIED, message }
        })?;
        let recorded = operations
            .iter()
            .zip(rules)
            .all(|(operation, rule)| self.record(&operation.to_string(), rule, None));
        let message = || format!("denied {}: it could not be written to the audit log", self.server());
        recorded.then_some(()).ok_or_else(|| RefusedMessage { code: rpc::DENIED, message: message() })
    }

    /// Records a message that no rule could let through.
    fn refuse(&self, sender: &str, RpcFault { code, reason }: RpcFault) -> RefusedMessage {
        let request = self.server().to_string();
        let message = format!("denied a message from the {sender} of {}: {reason}", self.server());
        self.record(&request, None, Some(&message));
        RefusedMessage { code, message }
    }
}

/// A message that does not pass. Its refusal has been recorded.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct RefusedMessage {
    code: i64,
    message: String,
}

/// The error that is sent in a refused message's place, so that nobody waits for ever.
enum Bounce {
    ToSender(Vec<u8>),
    ToReceiver(Vec<u8>),
    /// An error with no ID, for a sender that expects one even so.
    Stray(Vec<u8>),
    Nothing,
}

impl RefusedMessage {
    fn bounce(&self, outline: &MessageOutline) -> Bounce {
        let error = |id: &Value| rpc::error(id, self.code, &self.message);
        match outline.role() {
            MessageRole::Request(id) => Bounce::ToSender(error(&id)),
            MessageRole::Answer(id) => Bounce::ToReceiver(error(&id)),
            MessageRole::Unknown => Bounce::Stray(error(&Value::Null)),
            MessageRole::Notification => Bounce::Nothing,
        }
    }
}

/// Returns the kind of definition that an operation with this verb uses, if it uses one.
fn kind_of(verb: &str) -> Option<Kind> {
    match verb {
        "tool" => Some(Kind::Tool),
        "prompt" => Some(Kind::Prompt),
        _ => None,
    }
}

/// Returns the notification's name, if `message` is one. A request's method with no ID is an error.
fn notification(message: &Message) -> Result<Option<&str>, RpcFault> {
    let Message::Call { id: None, method, .. } = message else { return Ok(None) };
    method
        .strip_prefix("notifications/")
        .map(Some)
        .ok_or_else(|| RpcFault::invalid("it is a request with no `id`"))
}

/// Returns a URI as rules name it: decoded, with no query, fragment or final slash.
fn normalize_uri(uri: &str) -> Result<String, Malformed> {
    let differently =
        |what: &str| Malformed::new(format!("its URI has {what}, which a server could read differently"));
    let decode =
        |text| percent_decode_str(text).decode_utf8().map_err(|_| differently("an escape that is not valid"));
    let whole = decode(uri)?;
    let named = decode(uri.split(['?', '#']).next().unwrap_or(uri).trim_end_matches('/'))?;
    if let Some(what) = whole.split('/').chain(named.split('/')).find_map(ambiguity) {
        return Err(differently(&what.to_string()));
    }
    let lower = named.to_ascii_lowercase();
    let is_usual = |rest: &str| {
        rest.strip_prefix("//").is_some_and(|rest| !rest.starts_with("localhost") && !rest.contains("//"))
    };
    match lower.strip_prefix("file:") {
        _ if named.trim() != named => Err(differently("space around it")),
        Some(rest) if !rest.is_empty() && !is_usual(rest) => {
            Err(differently("another form than file:///PATH"))
        }
        _ => Ok(named.into_owned()),
    }
}

/// Returns a resource that the URI template could give and that may be read, if one is found.
fn template_instance(gate: &impl ServerGate, template: &str) -> Option<String> {
    const FILLER: &str = "x";
    // A variable for the query or fragment ends what rules see.
    let path =
        ["{?", "{#", "{&"].iter().fold(template, |text, start| text.split(start).next().unwrap_or(text));
    let pieces: Vec<_> =
        path.split('{').map(|piece| piece.rsplit('}').next().unwrap_or(piece).to_owned()).collect();
    let own = normalize_uri(&pieces.join(FILLER)).ok();
    let shape = aee_plan::Glob(pieces);
    let rules = gate.rules();
    let patterns = rules.iter().filter(|rule| rule.verbs == ["resource"]).flat_map(|rule| &rule.names);
    let examples =
        patterns.map(|name| name.text.trim_matches('"').replace("**", FILLER).replace('*', FILLER));
    own.into_iter()
        .chain(examples.filter(|uri| shape.matches(uri.as_bytes())))
        .find(|uri| gate.is_listed(uri))
}
