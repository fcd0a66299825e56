//! Decides which definitions of tools and prompts a client is shown, and stops the use of one that has changed.

use aee_plan::MatchKey;
use serde_json::{Map, Value};

use super::ServerGate;
use crate::definitions::{Definition, MAX_DEFINITIONS, Showing, Subject};
use crate::inspect::operation::Operation;

const CHANGED: &str =
    "its definition has changed during this run; review the server, and restart to accept it";
const UNPINNED: &str = "its definition is not the one that `locked` pins; `--pin` writes it there for review";

/// Whether the client may see `entry`, which defines the tool or prompt that `name` names.
pub(super) fn is_shown(gate: &impl ServerGate, verb: &str, name: &str, entry: &Value) -> bool {
    let (definitions, server) = (gate.definitions(), gate.server().server_or_url());
    let Some(kind) = super::kind_of(verb) else { return false };
    let listing = Operation { verb: verb.to_owned(), name: Some(name.to_owned()), ..gate.server().clone() };
    let listing = listing.matching(MatchKey::Listing);
    let is_allowed = |locks: Vec<MatchKey>| {
        gate.decide(&locks.into_iter().fold(listing.clone(), Operation::matching)).is_ok()
    };
    if !is_allowed(definitions.all_locks()) {
        return false;
    }
    let definition = Definition::new(Subject { server: &server, kind, name }, entry);
    let is_news = definitions.note(&definition);
    let request = listing.to_string();
    let withhold = |why: &str| {
        gate.record(&request, None, Some(&format!("withheld {request}: {why}")));
    };
    let is_pinned = definitions.all_locks().is_empty() || is_allowed(definitions.locks_of(&definition));
    match is_pinned.then(|| definitions.show(&definition)) {
        Some(Showing::Shown) => return true,
        Some(Showing::Appeared) => return gate.record_appearance(&request),
        Some(Showing::TooMany) => withhold(&format!("the run has seen {MAX_DEFINITIONS} definitions")),
        Some(Showing::Changed) if is_news => withhold(CHANGED),
        None if is_news => withhold(UNPINNED),
        Some(Showing::Changed) | None => {}
    }
    false
}

/// Notes that `result` has the last page of the server's list of this kind, if it does.
pub(super) fn note_end(gate: &impl ServerGate, verb: &str, result: &Map<String, Value>) {
    if let Some(kind) = super::kind_of(verb).filter(|_| result.get("nextCursor").is_none_or(Value::is_null)) {
        gate.definitions().end_list(&gate.server().server_or_url(), kind);
    }
}

/// Returns the first operation whose tool or prompt has changed, with the reason to refuse it.
pub(super) fn first_changed<'a>(
    gate: &impl ServerGate,
    operations: &'a [Operation],
) -> Option<(&'a Operation, &'static str)> {
    let has_changed = |operation: &&Operation| {
        let named = super::kind_of(&operation.verb).zip(operation.name.as_deref());
        named.is_some_and(|(kind, name)| {
            gate.definitions().has_changed(Subject { server: &operation.server_or_url(), kind, name })
        })
    };
    operations.iter().find(has_changed).map(|operation| (operation, CHANGED))
}
