//! Withholds an agent's card if it has changed during the run, or is not the one that `locked` pins.
//!
//! The check is a handler, so it also sees a card that a wider `http` or `connect` rule lets through.

use std::sync::Arc;

use aee_plan::MatchKey;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use crate::definitions::{Definition, Kind, Showing, Subject};
use crate::inspect::Connection;
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::body::{Body, MAX_PARSED_BYTES, full};
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{Attempt, BoxFuture, Handler};
use crate::refusal::{BadReply, Refusal};
use crate::{Event, RequestDecision, json};

const FILES: [&str; 2] = ["agent-card.json", "agent.json"];
/// A request for a card may name one of these versions of A2A.
pub const VERSIONS: [&str; 2] = ["0.3", "1.0"];

/// Checks the reply to a request for a card.
#[derive(Clone)]
pub struct CardCheck {
    pub connection: Arc<Connection>,
    pub head: RequestHead,
    /// The handshake with the agent whose card it is.
    pub agent: Operation,
}

/// Names one of an agent's cards, which may differ by file and version.
fn card_name(file: &str, version: &str) -> String {
    if VERSIONS.contains(&version) { format!("{file} {version}") } else { file.to_owned() }
}

/// Gives each operation a key for each file that pins its agent's card, unless another card has been seen since.
/// An agent's card is the nearest one that is pinned, at its URL or above.
pub fn add_locks(connection: &Connection, operations: Vec<Operation>) -> Vec<Operation> {
    let definitions = &connection.inspector.definitions;
    if definitions.all_locks().is_empty() {
        return operations;
    }
    let versions = || [""].into_iter().chain(VERSIONS);
    let names =
        Vec::from_iter(FILES.iter().flat_map(|file| versions().map(|version| card_name(file, version))));
    let with_locks = |operation: Operation| {
        let target = &operation.target;
        let server = &(0..=target.path.len())
            .map(|count| target.ancestor(count).to_string())
            .find(|server| definitions.is_pinned(Subject { server, kind: Kind::Card, name: "" }))
            .unwrap_or_else(|| target.to_string());
        let cards = Vec::from_iter(names.iter().map(|name| Subject { server, kind: Kind::Card, name }));
        definitions.locks_for_use(&cards).into_iter().fold(operation, Operation::matching)
    };
    operations.into_iter().map(with_locks).collect()
}

impl Handler for CardCheck {
    fn begin<'a>(
        self: Arc<Self>,
        _: &'a Connection,
        _: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>> {
        Box::pin(async { Ok(Some(Box::new(Arc::unwrap_or_clone(self)) as _)) })
    }
}

impl Attempt for CardCheck {
    fn sending(&mut self, _: &Request<Body>) {}

    fn reply(
        self: Box<Self>,
        response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>> {
        Box::pin(async move {
            let (mut parts, body) = response.into_parts();
            if parts.status >= StatusCode::BAD_REQUEST || parts.status == StatusCode::NOT_MODIFIED {
                return Ok(Response::from_parts(parts, body));
            }
            let over =
                |_| BadReply::new(format!("its card is cut off, or over {} MiB", MAX_PARSED_BYTES >> 20));
            let bytes = Limited::new(body, MAX_PARSED_BYTES).collect().await.map_err(over)?.to_bytes();
            // A redirect has no card, so under `locked` it is withheld as one that differs.
            let card = match parts.headers.get(header::LOCATION).filter(|_| parts.status.is_redirection()) {
                Some(place) => String::from_utf8_lossy(place.as_bytes()).into(),
                None => json::parse(&bytes).unwrap_or_else(|_| data_encoding::BASE64.encode(&bytes).into()),
            };
            if let Some(why) = self.reason_to_withhold(&card) {
                return Ok(self.withhold(why));
            }
            parts.headers.remove(header::CONTENT_LENGTH);
            Ok(Response::from_parts(parts, full(bytes.to_vec())))
        })
    }
}

impl CardCheck {
    fn reason_to_withhold(&self, card: &Value) -> Option<&'static str> {
        let Self { connection, head, agent } = self;
        let definitions = &connection.inspector.definitions;
        let file = head.location.lenient_names().0.pop().unwrap_or_default();
        let (server, name) =
            (head.location.ancestor(2).to_string(), card_name(&file, head.header("a2a-version")));
        let definition = Definition::new(Subject { server: &server, kind: Kind::Card, name: &name }, card);
        definitions.note(&definition);

        let locks = if card.is_object() { definitions.locks_of(&definition) } else { Vec::new() };
        let facts = RequestFacts { head: Some(head), body: None, operation: agent };
        let caller = connection.target.caller.as_ref();
        // A card is part of the handshake, which any rule on the agent allows whatever its `locked` says.
        let is_pinned = connection.connect_rule.is_some()
            || match connection.inspector.authorizer.decide(&facts, caller, false) {
                Ruling::Allowed(rules) => rules.iter().any(|rule| {
                    rule.locked.is_empty()
                        || rule.locked.iter().any(|file| locks.contains(&MatchKey::Locked(file.clone())))
                }),
                Ruling::Denied(_) | Ruling::Default(_) | Ruling::Failed(_) => false,
            };
        match is_pinned.then(|| definitions.show(&definition)) {
            Some(Showing::Shown | Showing::Appeared) => None,
            Some(Showing::Changed) => {
                Some("it has changed during this run; review the agent, and restart to accept it")
            }
            Some(Showing::TooMany) => Some("the run has seen too many definitions"),
            None if card.is_object() => {
                Some("it is not the one that `locked` pins; `--pin` writes it there for review")
            }
            None => Some("`locked` needs a JSON object, and not a redirect or a page"),
        }
    }

    /// Records that the card is withheld, and returns what the client gets in its place.
    fn withhold(&self, why: &str) -> Response<Body> {
        let Self { connection, head, agent } = self;
        let (url, request) = (head.location.to_string(), agent.to_string());
        let message = format!("withheld the card at {url}: {why}");
        let decision =
            RequestDecision { refusal: Some(&message), ..connection.decision(&head.method, &url, &request) };
        connection.rules.supervisor.record(&Event::Request(decision));
        Dialect::TEXT.reply(StatusCode::FORBIDDEN, &message)
    }
}
