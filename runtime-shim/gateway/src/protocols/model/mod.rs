//! Reads inference requests to the model APIs in the table of `aee-vocabulary`.
//!
//! A `model` rule opens inference only, so a request that has the provider call or fetch anything is refused.

mod account;
mod apis;
mod call;
mod errors;
mod handler;
mod maximum;
mod meter;
mod outward;
mod reach;
mod reply_summary;
mod reservation;
mod route;
mod settings;
mod socket_messages;
mod target;
mod token_lists;
mod tool_calls;
mod unknown;
pub mod usage;
mod usage_request;

use std::sync::Arc;

use aee_plan::{Limit, ModelWork, Plan, Resource, Service, Url};
use http::StatusCode;
use serde_json::Value;

use self::account::TokenBudget;
use self::call::InferenceCall;
use self::errors::api_error;
use self::handler::{InferenceHandler, UsageRefusers};
use self::reach::Reach;
use self::target::{InferenceTarget, named_targets};
use self::token_lists::TokenLists;
use self::unknown::UnknownEndpoints;
use crate::inspect::Connection;
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Sending};
use crate::json;
use crate::location::Location;
use crate::refusal::Refusal;

const ALLOWED_QUERY_KEYS: [&str; 6] = ["alt", "api-key", "api-version", "api_key", "beta", "key"];
/// Google's `alt` chooses the reply's format, and usage can be read only in these.
const READABLE_FORMATS: [&str; 2] = ["json", "sse"];

#[derive(Clone, Default)]
pub struct Models {
    /// The URLs of the `model` rules.
    apis: Vec<Url>,
    budget: Arc<TokenBudget>,
    usage_refusers: Arc<UsageRefusers>,
    unknown: Arc<UnknownEndpoints>,
}

/// An inference request that could be read.
struct Inference {
    call: Arc<InferenceCall>,
    body: Arc<Value>,
    reach: Reach,
}

impl Models {
    pub fn new(plan: &Plan) -> Self {
        Self::default().under(plan)
    }

    fn under(self, plan: &Plan) -> Self {
        self.budget.set(plan);
        let rules = plan.network.inspect.iter().filter(|rule| rule.service == Service::Model);
        Self { apis: rules.flat_map(|rule| rule.urls.clone()).collect(), ..self }
    }

    /// Returns one reading for each way in which a rule names the API.
    async fn readings(
        &self,
        connection: &Connection,
        head: &RequestHead,
        request_body: &mut RequestBody,
    ) -> Vec<ParsedRequest> {
        let mut readings = Vec::new();
        for (target, bases) in named_targets(connection, head) {
            let inference = read(head, request_body, &target).await;
            readings.extend(bases.into_iter().map(|base| match &inference {
                Ok(inference) => self.reading(connection, head, base, inference),
                Err(refusal) => self.unreadable(connection, base.0, refusal.clone()),
            }));
        }
        if readings.is_empty() && self.budget.is_set() && (head.verb() == "POST" || head.websocket) {
            readings.push(self.unknown.parse(head, request_body, &self.budget).await);
        }
        readings
    }

    fn reading(
        &self,
        connection: &Connection,
        head: &RequestHead,
        (base, may_allow): (Location, bool),
        Inference { call, body, reach }: &Inference,
    ) -> ParsedRequest {
        let sending = match outward::refusal(connection, head, &base, body, reach) {
            _ if !may_allow => {
                Sending::Refused(Refusal::forbidden("its path does not have the version that the rule's has"))
            }
            Some(refusal) => Sending::Refused(refusal),
            None => Sending::Unchanged,
        };
        let mut api = Operation { body: Some(Arc::clone(body)), ..Operation::new(Service::Model, base) };
        if let Some(most) = call.max_output {
            api.values.insert("max_output".to_owned(), most.min(i64::MAX as u64).into());
        }
        let operations =
            call.models.iter().map(|model| Operation { name: Some(model.clone()), ..api.clone() }).collect();
        let recording = connection.rules.supervisor.recording();
        let handler = Arc::new(InferenceHandler::new(call, &self.budget, &self.usage_refusers, recording));
        ParsedRequest { handler: Some(handler), ..ParsedRequest::new(operations, sending, api_error()) }
    }

    /// What cannot be read can be neither counted nor routed, so no wider rule may then let it through.
    fn unreadable(&self, connection: &Connection, base: Location, refusal: Refusal) -> ParsedRequest {
        let must_be_read = self.budget.is_set() || !connection.inspector.routes.is_empty();
        let sending = if must_be_read { Sending::Barred(refusal) } else { Sending::Unreadable(refusal) };
        ParsedRequest::new(vec![Operation::new(Service::Model, base)], sending, api_error())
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
        Box::pin(self.readings(connection, head, request_body))
    }

    fn takes_bulky_body(&self, connection: &Connection, head: &RequestHead) -> bool {
        !named_targets(connection, head).is_empty()
    }

    fn reloaded(&self, plan: &Plan) -> Option<Arc<dyn Protocol>> {
        Some(Arc::new(self.clone().under(plan)))
    }

    /// Codex tries a WebSocket first, and falls back to a POST.
    fn is_chatter(&self, head: &RequestHead) -> bool {
        head.websocket
            && self.apis.iter().any(|url| url.is_at(head.location.site.dial(), false))
            && !InferenceTarget::all_in(&head.location).is_empty()
    }

    /// The SDKs show a reason only if it is in JSON.
    fn dialect_of_host(&self) -> Option<Dialect> {
        Some(api_error())
    }

    fn spent(&self, limit: &Limit) -> Option<u64> {
        (limit.parts().0.resource == Resource::Tokens).then(|| self.budget.spent(limit))
    }
}

async fn read(
    head: &RequestHead,
    request_body: &mut RequestBody,
    target: &InferenceTarget,
) -> Result<Inference, Refusal> {
    check_head(head, target)?;
    let bytes = request_body.json(head).await?;
    let parsed = match target.endpoint.work {
        ModelWork::Embedding => TokenLists::parse_apart(bytes),
        ModelWork::Chat | ModelWork::Generation | ModelWork::Count => {
            json::parse(bytes).map(|body| (body, None))
        }
    };
    let (Value::Object(mut body), token_lists) = parsed.map_err(Refusal::malformed)? else {
        return Err(Refusal::malformed("its body is not one JSON object"));
    };
    apis::for_kind(target.endpoint.api).respell(&mut body).map_err(Refusal::malformed)?;
    let reach = reach::survey(&body);
    let call =
        InferenceCall::new(target, &body, &reach, bytes.len(), token_lists).map_err(Refusal::malformed)?;
    Ok(Inference { call: Arc::new(call), body: Arc::new(body.into()), reach })
}

fn check_head(head: &RequestHead, target: &InferenceTarget) -> Result<(), Refusal> {
    let is_allowed = |key: &str, value: &str| {
        ALLOWED_QUERY_KEYS.contains(&key)
            && !value.contains(';')
            && (key != "alt" || READABLE_FORMATS.contains(&value))
    };
    if head.websocket {
        let reason =
            "it is a WebSocket, whose messages are not inspected; have the client use HTTP".to_owned();
        // Codex retries for a while after any other status.
        Err(Refusal { status: StatusCode::UPGRADE_REQUIRED, reason })
    } else if !target.is_exact {
        let tail = target.endpoint.path_for("MODEL").join("/");
        Err(Refusal::forbidden(format!("its path does not end in exactly /{tail}")))
    } else if let Some((key, _)) = head.parameters().find(|(key, value)| !is_allowed(key, value)) {
        Err(Refusal::forbidden(format!(
            "it has {} in its query, which a server could read for its body",
            json::quote_excerpt(&key)
        )))
    } else {
        Ok(())
    }
}
