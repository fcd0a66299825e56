//! Asks the rules about a request that the gateway would make to an index by itself.

use aee_plan::{Service, WebRule};
use http::HeaderMap;

use crate::inspect::Connection;
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::location::Location;

/// What the rules say of one operation on a registry.
pub enum LookupRuling<'a> {
    /// These rules of the registry allow it. The first has the secret, if any has.
    Allowed(Vec<&'a WebRule>),
    /// An `http` rule allows it, and no rule of the registry does.
    AllowedAsHttp,
    /// An `ask` rule holds it.
    Held,
    Undecided,
    Denied,
}

pub fn decide<'a>(connection: &'a Connection, head: &RequestHead, operation: &Operation) -> LookupRuling<'a> {
    let Connection { inspector, target, .. } = connection;
    let facts = RequestFacts { head: Some(head), body: None, operation };
    let caller = target.caller.as_ref();
    match (
        inspector.authorizer.decide(&facts, caller, false),
        inspector.ask_authorizer.ask_rule(&facts, caller),
    ) {
        (Ruling::Denied(_) | Ruling::Failed(_), _) | (_, Err(_)) => LookupRuling::Denied,
        (_, Ok(Some(_))) => LookupRuling::Held,
        (Ruling::Default(_), Ok(None)) => LookupRuling::Undecided,
        (Ruling::Allowed(mut rules), Ok(None)) => {
            rules.retain(|rule| rule.service != Service::Http);
            if rules.is_empty() { LookupRuling::AllowedAsHttp } else { LookupRuling::Allowed(rules) }
        }
    }
}

/// Returns the rules that allow an operation, and whether an `ask` rule holds it.
pub fn allowing<'a>(
    connection: &'a Connection,
    head: &RequestHead,
    operation: &Operation,
) -> (Vec<&'a WebRule>, bool) {
    let Connection { inspector, target, .. } = connection;
    let facts = RequestFacts { head: Some(head), body: None, operation };
    let is_held = matches!(inspector.ask_authorizer.ask_rule(&facts, target.caller.as_ref()), Ok(Some(_)));
    match inspector.authorizer.decide(&facts, target.caller.as_ref(), false) {
        Ruling::Allowed(rules) => (rules, is_held),
        _ => (Vec::new(), false),
    }
}

/// Returns the head that the client's request would have at another location.
pub fn head_at(head: &RequestHead, location: Location) -> RequestHead {
    let mut moved = head.clone();
    moved.raw_path = location.encoded_path();
    moved.location = location;
    moved.query = None;
    moved
}

/// Returns the headers that carry the secret of the rules that allow a lookup, if they have one.
pub fn signature(connection: &Connection, head: &RequestHead, rules: &[&WebRule]) -> Option<HeaderMap> {
    let (credential, _) = connection.inspector.secrets.current(rules.first()?.with.as_deref()).ok()?;
    Some(credential?.sign(head, false).0)
}
