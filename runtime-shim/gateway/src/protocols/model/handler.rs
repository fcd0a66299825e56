//! Routes every inference request that is allowed, and counts it against `limit tokens`.

use std::sync::{Arc, Mutex};

use http::Response;

use super::budget::{TokenBudget, TokenReservation};
use super::call::InferenceCall;
use super::errors::api_error;
use super::maximum::AddedMaximum;
use super::route;
use crate::inspect::Connection;
use crate::inspect::body::Body;
use crate::inspect::denial::Denial;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{Attempt, BoxFuture, Handler, Rewrite};
use crate::lock;
use crate::refusal::Refusal;

pub struct InferenceHandler {
    call: Arc<InferenceCall>,
    budget: Arc<TokenBudget>,
    /// The maximum to try next, once the provider has refused one that we added.
    next_maximum: Mutex<Option<AddedMaximum>>,
}

impl InferenceHandler {
    pub fn new(call: &Arc<InferenceCall>, budget: &Arc<TokenBudget>) -> Self {
        Self { call: Arc::clone(call), budget: Arc::clone(budget), next_maximum: Mutex::default() }
    }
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
        let body = operation.body.as_ref().and_then(|body| self.call.rewritten(body, model));
        Ok(Rewrite { route, body })
    }

    fn begin<'a>(
        self: Arc<Self>,
        connection: &'a Connection,
        operation: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>> {
        let maximum = *lock(&self.next_maximum);
        Box::pin(async move {
            let supervisor = &connection.rules.supervisor;
            let opened =
                TokenReservation::open(supervisor, &self.budget, &self.call, operation.to_string(), maximum);
            Ok(opened.await?.map(|reservation| Box::new(reservation) as _))
        })
    }

    fn may_repeat(&self) -> bool {
        self.call.sets_no_maximum() && self.budget.is_set()
    }

    /// If the provider refuses a maximum that `limit tokens` added to the request, it goes again with
    /// another.
    fn wants_repeat(&self, response: Response<Body>) -> BoxFuture<'_, (Response<Body>, bool)> {
        Box::pin(async {
            let (response, next) = AddedMaximum::after(response).await;
            *lock(&self.next_maximum) = next;
            (response, next.is_some())
        })
    }

    fn failure_dialect(&self) -> Dialect {
        api_error()
    }
}
