//! Inference requests to OpenAI-style and Anthropic-style APIs.

mod budget;
mod call;
mod maximum;
mod reach;
mod route;
pub mod usage;

use std::sync::Arc;

use aee_plan::{Effect, Service};
use serde_json::{Map, Value};

pub use self::budget::{Budget, Progress, TokenReservation};
pub use self::call::Call;
use self::call::Endpoint;
pub use self::maximum::AddedMaximum;
pub use self::route::RoutedRequest;
use crate::inspect::Connection;
use crate::inspect::body::{MAX_LARGE_BYTES, Sent};
use crate::inspect::head::Head;
use crate::inspect::parsed_request::{Dialect, Handling, Operation, ParsedRequest, Refusal, Sending};
use crate::json;
use crate::location::Location;

const QUERY: [&str; 5] = ["api-key", "api-version", "api_key", "beta", "key"];

/// One for each way in which a rule names the API.
pub async fn claims(
    connection: &Connection,
    head: &Head,
    sent: &mut Sent,
) -> Vec<(ParsedRequest, Option<Handling>)> {
    let (inspector, counts) = (&connection.inspector, connection.shared.budget.is_set());
    let endpoint =
        Endpoint::of(&head.location.plain_names().0).filter(|_| head.verb() == "POST" || head.websocket);
    let Some(endpoint) = endpoint else { return Vec::new() };
    let is_named = |(base, may_allow): &(Location, bool)| {
        inspector
            .judge
            .naming(Service::Model, base)
            .iter()
            .any(|rule| *may_allow || rule.effect == Effect::Deny)
    };
    let bases: Vec<_> =
        readings(head.location.above(endpoint.tail.len())).into_iter().filter(is_named).collect();
    if bases.is_empty() {
        return Vec::new();
    }
    let read = read(head, sent, endpoint.tail).await.and_then(|body| {
        let found = reach::survey(&body);
        let call =
            Call::new(&body, found.models, sent.read.len(), endpoint, counts).map_err(Refusal::malformed)?;
        Ok((Arc::new(call), Arc::new(Value::from(body)), found.outward))
    });
    let claim = |(base, may_allow): (Location, bool)| {
        let mut api = Operation::new(Service::Model, base);
        let (call, body, outward) = match &read {
            Ok(read) => read,
            Err(refusal) => {
                // What cannot be read can be neither counted nor routed, so no wider rule may let it through.
                let refuse = if counts || !inspector.routes.is_empty() {
                    Sending::Barred
                } else {
                    Sending::Unreadable
                };
                return (
                    ParsedRequest {
                        parts: vec![api],
                        sending: refuse(refusal.clone()),
                        dialect: Dialect::Api,
                    },
                    None,
                );
            }
        };
        api.body = Some(Arc::clone(body));
        api.values
            .extend(call.most_output.map(|most| ("max_output".to_owned(), most.min(i64::MAX as u64).into())));
        let parts =
            call.models.iter().map(|model| Operation { name: Some(model.clone()), ..api.clone() }).collect();
        let sending = match outward {
            Some(what) => {
                Sending::Refused(Refusal::forbidden(format!("a model rule opens inference only, and {what}")))
            }
            None if !may_allow => {
                Sending::Refused(Refusal::forbidden("its path has no /v1, and the rule's has"))
            }
            None => Sending::Unchanged,
        };
        (ParsedRequest { parts, sending, dialect: Dialect::Api }, Some(Handling::Model(Arc::clone(call))))
    };
    bases.into_iter().map(claim).collect()
}

/// An API's start with `v1` and without, and whether an allow counts there. Some servers serve both paths.
fn readings(base: Location) -> [(Location, bool); 2] {
    let is_versioned = |at: &Location| at.path.last().is_some_and(|last| last.eq_ignore_ascii_case("v1"));
    let other = if is_versioned(&base) { base.above(1) } else { base.join(&["v1"]) };
    let counts = !is_versioned(&other);
    [(base, true), (other, counts)]
}

async fn read(head: &Head, sent: &mut Sent, tail: &[&str]) -> Result<Map<String, Value>, Refusal> {
    if head.websocket {
        return Err(Refusal::forbidden(
            "it is a WebSocket, whose messages are not inspected; have the client use HTTP",
        ));
    } else if !head.location.plain_names().1 || !head.location.names().ends_with(tail) {
        return Err(Refusal::forbidden(format!("its path does not end in exactly /{}", tail.join("/"))));
    } else if let Some((key, _)) =
        head.parameters().find(|(key, value)| !QUERY.contains(&&**key) || value.contains(';'))
    {
        return Err(Refusal::forbidden(format!(
            "it has {} in its query, which a server could read for its body",
            json::shown(&key)
        )));
    }
    sent.most = MAX_LARGE_BYTES;
    match json::parse(sent.json(head).await?).map_err(Refusal::malformed)? {
        Value::Object(body) => Ok(body),
        _ => Err(Refusal::malformed("its body is not one JSON object")),
    }
}
