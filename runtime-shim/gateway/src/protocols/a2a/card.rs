//! Withholds an agent's card if it has changed during the run, or is not the one that `locked` pins.

use aee_plan::MatchKey;
use http::{Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};

use crate::definitions::{Definition, Kind, Showing, Subject};
use crate::inspect::Connection;
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::body::{Body, MAX_PARSED_BYTES, full};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, RebuiltHook, ServerReply};
use crate::refusal::BadReply;
use crate::{Event, RequestDecision, json};

const FILES: [&str; 2] = ["agent-card.json", "agent.json"];
/// A request for a card may name one of these versions of A2A.
pub const VERSIONS: [&str; 2] = ["0.3", "1.0"];

/// Checks the reply to the request for a card that has this head.
pub struct CardCheck(pub RequestHead);

/// Names one of an agent's cards, which may differ by file and version.
fn card_name(file: &str, version: &str) -> String {
    if VERSIONS.contains(&version) { format!("{file} {version}") } else { file.to_owned() }
}

/// Gives each operation a key for each file that pins its agent's card, unless another card has been seen since.
pub fn add_locks(connection: &Connection, operations: Vec<Operation>) -> Vec<Operation> {
    let versions = || [""].into_iter().chain(VERSIONS);
    let names =
        Vec::from_iter(FILES.iter().flat_map(|file| versions().map(|version| card_name(file, version))));
    let with_locks = |operation: Operation| {
        let places =
            (0..=operation.target.path.len()).map(|count| operation.target.ancestor(count).to_string());
        let locks = places.flat_map(|place| {
            let cards = names.iter().map(|name| Subject { server: &place, kind: Kind::Card, name });
            connection.inspector.definitions.locks_for_use(&Vec::from_iter(cards))
        });
        Vec::from_iter(locks).into_iter().fold(operation, Operation::matching)
    };
    operations.into_iter().map(with_locks).collect()
}

impl RebuiltHook for CardCheck {
    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        Box::pin(async move {
            let (connection, operation) = (reply.connection, reply.operation);
            let (mut parts, body) = reply.pass()?.into_parts();
            if parts.status >= StatusCode::BAD_REQUEST {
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
            self.check(connection, operation, &card)?;
            parts.headers.remove(header::CONTENT_LENGTH);
            Ok(Response::from_parts(parts, full(bytes.to_vec())))
        })
    }
}

impl CardCheck {
    fn check(
        &self,
        connection: &Connection,
        operation: &Operation,
        card: &serde_json::Value,
    ) -> Result<(), BadReply> {
        let (head, definitions) = (&self.0, &connection.inspector.definitions);
        let file = head.location.lenient_names().0.pop().unwrap_or_default();
        let (server, name) =
            (head.location.ancestor(2).to_string(), card_name(&file, head.header("a2a-version")));
        let definition = Definition::new(Subject { server: &server, kind: Kind::Card, name: &name }, card);
        definitions.note(&definition);

        let locks = if card.is_object() { definitions.locks_of(&definition) } else { Vec::new() };
        let facts = RequestFacts { head: Some(head), body: None, operation };
        let caller = connection.target.caller.as_ref();
        // A card is part of the handshake, which any rule on the agent allows whatever its `locked` says.
        let is_pinned = match connection.inspector.authorizer.decide(&facts, caller, false) {
            Ruling::Allowed(rules) => rules.iter().any(|rule| {
                rule.locked.is_empty()
                    || rule.locked.iter().any(|file| locks.contains(&MatchKey::Locked(file.clone())))
            }),
            _ => connection.connect_rule.is_some(),
        };
        let why = match is_pinned.then(|| definitions.show(&definition)) {
            Some(Showing::Shown | Showing::Appeared) => return Ok(()),
            Some(Showing::Changed) => {
                "its card has changed during this run; review the agent, and restart to accept it"
            }
            Some(Showing::TooMany) => "the run has seen too many definitions",
            None => "its card is not the one that `locked` pins; `--pin` writes it there for review",
        };
        let (url, request) = (head.location.to_string(), operation.to_string());
        let refusal = Some(&*format!("withheld {request}: {why}"));
        let decision =
            RequestDecision { refusal, quiet: true, ..connection.decision(&head.method, &url, &request) };
        connection.rules.supervisor.record(&Event::Request(decision));
        Err(BadReply::new(why))
    }
}
