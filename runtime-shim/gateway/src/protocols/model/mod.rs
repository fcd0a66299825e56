//! Reads inference requests to OpenAI-style and Anthropic-style APIs.
//!
//! A `model` rule opens inference only, so a request that has the provider call or fetch anything is refused.

mod apis;
mod budget;
mod call;
mod errors;
mod handler;
mod maximum;
mod reach;
mod route;
pub mod usage;

use std::sync::Arc;

use aee_plan::{Effect, ModelEndpoint, Plan, Resource, Service};
use serde_json::{Map, Value};

use self::budget::TokenBudget;
use self::call::InferenceCall;
use self::errors::api_error;
use self::handler::InferenceHandler;
use self::route::base_variants;
use crate::inspect::Connection;
use crate::inspect::body::{MAX_LARGE_BYTES, RequestBody};
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Sending};
use crate::json;
use crate::location::Location;
use crate::refusal::Refusal;

const ALLOWED_QUERY_KEYS: [&str; 5] = ["api-key", "api-version", "api_key", "beta", "key"];

pub struct Models {
    budget: Arc<TokenBudget>,
}

impl Models {
    pub fn new(plan: &Plan) -> Self {
        let budget = Arc::<TokenBudget>::default();
        budget.set(plan.limit(Resource::Tokens));
        Self { budget }
    }
}

impl Protocol for Models {
    fn speaks(&self, service: Service) -> bool {
        service == Service::Model
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        Box::pin(parse_readings(connection, head, request_body, &self.budget))
    }

    /// What has been spent stays spent, and counts against the new limit.
    fn reloaded(&self, plan: &Plan) -> Option<Arc<dyn Protocol>> {
        self.budget.set(plan.limit(Resource::Tokens));
        None
    }

    /// The SDKs show a reason only if it is in JSON.
    fn dialect_of_host(&self) -> Option<Dialect> {
        Some(api_error())
    }

    fn spent(&self, resource: Resource) -> Option<u64> {
        (resource == Resource::Tokens).then(|| self.budget.spent())
    }
}

/// Returns one reading for each way in which a rule names the API.
async fn parse_readings(
    connection: &Connection,
    head: &RequestHead,
    request_body: &mut RequestBody,
    budget: &Arc<TokenBudget>,
) -> Vec<ParsedRequest> {
    let inspector = &connection.inspector;
    let has_token_limit = budget.is_set();
    let (names, _) = head.location.lenient_names();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let endpoint = ModelEndpoint::ALL.iter().find(|endpoint| names.ends_with(endpoint.path));
    let Some(endpoint) = endpoint.filter(|_| head.verb() == "POST" || head.websocket) else {
        return Vec::new();
    };
    let is_named = |(base, may_allow): &(Location, bool)| {
        inspector
            .authorizer
            .rules_naming(Service::Model, base)
            .iter()
            .any(|rule| *may_allow || rule.effect == Effect::Deny)
    };
    let bases: Vec<_> =
        base_variants(head.location.ancestor(endpoint.path.len())).into_iter().filter(is_named).collect();
    if bases.is_empty() {
        return Vec::new();
    }
    let read = read(head, request_body, endpoint.path).await.and_then(|body| {
        let found = reach::survey(&body);
        let call =
            InferenceCall::new(&body, found.models, request_body.buffered.len(), endpoint, has_token_limit)
                .map_err(Refusal::malformed)?;
        Ok((Arc::new(call), Arc::new(Value::from(body)), found.outward))
    });
    let reading = |(base, may_allow): (Location, bool)| {
        let mut api = Operation::new(Service::Model, base);
        let (call, body, outward) = match &read {
            Ok(read) => read,
            Err(refusal) => {
                // What cannot be read can be neither counted nor routed, so no wider rule may let it through.
                let refuse = if has_token_limit || !inspector.routes.is_empty() {
                    Sending::Barred
                } else {
                    Sending::Unreadable
                };
                return ParsedRequest::new(vec![api], refuse(refusal.clone()), api_error());
            }
        };
        api.body = Some(Arc::clone(body));
        api.values
            .extend(call.max_output.map(|most| ("max_output".to_owned(), most.min(i64::MAX as u64).into())));
        let operations =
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
        let handler = Arc::new(InferenceHandler::new(call, budget));
        ParsedRequest { handler: Some(handler), ..ParsedRequest::new(operations, sending, api_error()) }
    };
    bases.into_iter().map(reading).collect()
}

async fn read(
    head: &RequestHead,
    request_body: &mut RequestBody,
    tail: &[&str],
) -> Result<Map<String, Value>, Refusal> {
    if head.websocket {
        return Err(Refusal::forbidden(
            "it is a WebSocket, whose messages are not inspected; have the client use HTTP",
        ));
    } else if !head.location.lenient_names().1 || !head.location.names().ends_with(tail) {
        return Err(Refusal::forbidden(format!("its path does not end in exactly /{}", tail.join("/"))));
    } else if let Some((key, _)) =
        head.parameters().find(|(key, value)| !ALLOWED_QUERY_KEYS.contains(&&**key) || value.contains(';'))
    {
        return Err(Refusal::forbidden(format!(
            "it has {} in its query, which a server could read for its body",
            json::quote_excerpt(&key)
        )));
    }
    request_body.max_bytes = MAX_LARGE_BYTES;
    match json::parse(request_body.json(head).await?).map_err(Refusal::malformed)? {
        Value::Object(body) => Ok(body),
        _ => Err(Refusal::malformed("its body is not one JSON object")),
    }
}
