//! Routes every inference request that is allowed, and counts it against `limit tokens`.

use std::sync::{Arc, Mutex, OnceLock};

use http::{Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};

use super::account::TokenBudget;
use super::call::InferenceCall;
use super::errors::api_error;
use super::reply_summary::ReplySummary;
use super::reservation::{Additions, TokenReservation};
use super::route;
use super::usage_request::UsageRequest;
use crate::cache::Cache;
use crate::inspect::Connection;
use crate::inspect::body::{Body, MAX_PARSED_BYTES, full};
use crate::inspect::denial::Denial;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{Attempt, BoxFuture, Handler, ReplyReader, Rewrite};
use crate::refusal::Refusal;
use crate::{Recording, lock};

/// The models that refuse to be asked for a stream's usage, each as an operation on it is written.
pub type UsageRefusers = Cache<String, ()>;

pub struct InferenceHandler {
    call: Arc<InferenceCall>,
    budget: Arc<TokenBudget>,
    usage_refusers: Arc<UsageRefusers>,
    /// The model that answers, after any route, as `usage_refusers` names it.
    destination: OnceLock<String>,
    /// The name alone of that model.
    model: OnceLock<String>,
    /// The audit log needs the usage, even if no limit does.
    logs_usage: bool,
    /// What to add next, once the provider has refused something that we added.
    retry: Mutex<Option<Additions>>,
}

impl InferenceHandler {
    pub fn new(
        call: &Arc<InferenceCall>,
        budget: &Arc<TokenBudget>,
        usage_refusers: &Arc<UsageRefusers>,
        recording: Recording,
    ) -> Self {
        Self {
            call: Arc::clone(call),
            budget: Arc::clone(budget),
            usage_refusers: Arc::clone(usage_refusers),
            destination: OnceLock::new(),
            model: OnceLock::new(),
            logs_usage: recording == Recording::Requested,
            retry: Mutex::default(),
        }
    }

    /// Remembers a model that has answered once it was no longer asked for usage. An error alone proves nothing,
    /// since the client's own text can be in it.
    fn note_success(&self) {
        let has_stopped_asking = lock(&self.retry).is_some_and(|retry| !retry.asks_for_usage);
        if let Some(destination) =
            self.destination.get().filter(|_| self.call.hides_usage && has_stopped_asking)
        {
            self.usage_refusers.insert(destination.clone(), ());
        }
    }
}

/// Returns what to add to the next try, if the provider's `error` refuses something in `tried`.
fn next_additions(tried: Additions, error: &str) -> Option<Additions> {
    if tried.asks_for_usage && ["stream_options", "include_usage"].iter().any(|key| error.contains(key)) {
        return Some(Additions { asks_for_usage: false, ..tried });
    }
    Some(Additions { maximum: Some(tried.maximum?.next(error)?), ..tried })
}

impl Handler for InferenceHandler {
    fn rewrite<'a>(
        &self,
        connection: &'a Connection,
        head: &RequestHead,
        operation: &Operation,
    ) -> Result<Rewrite<'a>, Denial<'a>> {
        let route = route::find(connection, head, &self.call, operation)?;
        let model = route.as_ref().and_then(|route| route.operation.name.as_deref());
        let body =
            operation.body.as_ref().zip(model).and_then(|(body, model)| self.call.renamed(body, model));
        self.destination
            .get_or_init(|| route.as_ref().map_or(operation, |route| &route.operation).to_string());
        self.model.get_or_init(|| model.or(operation.name.as_deref()).unwrap_or_default().to_owned());
        Ok(Rewrite { route, body })
    }

    fn begin<'a>(
        self: Arc<Self>,
        connection: &'a Connection,
        operation: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>> {
        let is_refused = self.destination.get().and_then(|model| self.usage_refusers.get(model)).is_some();
        let first = Additions { maximum: None, asks_for_usage: self.call.hides_usage && !is_refused };
        let wanted = lock(&self.retry).unwrap_or(first);
        Box::pin(async move {
            let supervisor = &connection.rules.supervisor;
            let opened =
                TokenReservation::open(supervisor, &self.budget, &self.call, operation.to_string(), wanted);
            Ok(match opened.await? {
                Some(reservation) => Some(Box::new(reservation) as _),
                None if wanted.asks_for_usage && self.logs_usage => {
                    Some(Box::new(UsageRequest::default()) as _)
                }
                None => None,
            })
        })
    }

    fn may_repeat(&self) -> bool {
        let may_add_for_limit =
            (self.call.sets_no_maximum() || self.call.hides_usage) && self.budget.is_set();
        may_add_for_limit || (self.call.hides_usage && self.logs_usage)
    }

    /// If the provider refuses what we added to the request, it goes again with that changed.
    fn wants_repeat(&self, response: Response<Body>) -> BoxFuture<'_, (Response<Body>, bool)> {
        Box::pin(async {
            let status = response.status();
            if status.is_success() {
                self.note_success();
            }
            let is_refusal = [StatusCode::BAD_REQUEST, StatusCode::UNPROCESSABLE_ENTITY].contains(&status);
            let tried = response.extensions().get::<Additions>().copied();
            let Some(tried) =
                tried.filter(|tried| is_refusal && (tried.asks_for_usage || tried.maximum.is_some()))
            else {
                return (response, false);
            };
            let (mut parts, body) = response.into_parts();
            let error = Limited::new(body, MAX_PARSED_BYTES).collect().await;
            let error = error.map(|all| all.to_bytes()).unwrap_or_default();
            parts.headers.remove(header::CONTENT_LENGTH);
            let next = next_additions(tried, &String::from_utf8_lossy(&error));
            *lock(&self.retry) = next;
            (Response::from_parts(parts, full(error)), next.is_some())
        })
    }

    fn failure_dialect(&self) -> Dialect {
        api_error()
    }

    fn reply_reader(&self) -> Option<Box<dyn ReplyReader>> {
        Some(Box::new(ReplySummary::new(self.model.get()?)))
    }
}
