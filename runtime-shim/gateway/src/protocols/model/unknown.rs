//! Holds to `limit tokens` the requests to a model's host that are for no known endpoint.
//!
//! Only an `http` or `connect` rule lets one through, and nothing is reserved for it. It is counted if its
//! reply reports usage. Otherwise, if it looks like work for a model, the user is told that it is not counted.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex};

use aee_plan::{MODEL_API_VERSIONS, Service};
use http::{Request, Response};
use http_body_util::BodyExt;
use memchr::memmem;

use super::account::{Spending, TokenBudget};
use super::errors::api_error;
use super::meter::ReplyMeter;
use super::socket_messages::SocketMessages;
use crate::cache::Cache;
use crate::inspect::Connection;
use crate::inspect::body::{Body, RequestBody};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{Attempt, BoxFuture, Handler, ParsedRequest, Sending, SocketWatcher};
use crate::refusal::{BadReply, Refusal};
use crate::{Event, Supervisor, lock};

/// With this many kinds of request that use tokens, every kind is taken to use them.
const MAX_SPENDING_KINDS: usize = 1024;
/// This much of a body is searched for a sign of a model.
const SEARCHED_BYTES: usize = 1 << 20;
/// These are keys of JSON or fields of a form. The last two start an escaped letter, which could hide one.
const SIGNS_OF_A_MODEL: [&str; 5] = ["\"model\"", "\"messages\"", "\"contents\"", "\\u006", "\\u007"];

/// What has been learnt about each kind of request, as `kind_of` names them.
#[derive(Default)]
pub struct UnknownEndpoints {
    spending: Mutex<HashSet<String>>,
    announced: Cache<String, ()>,
}

impl UnknownEndpoints {
    /// Reads a request as plain HTTP, with a handler that counts it.
    pub async fn parse(
        self: &Arc<Self>,
        head: &RequestHead,
        request_body: &mut RequestBody,
        budget: &Arc<TokenBudget>,
    ) -> ParsedRequest {
        let operation = Operation {
            verb: head.verb().to_owned(),
            ..Operation::new(Service::Http, head.location.clone())
        };
        let (sending, may_use_a_model) = match may_use_a_model(head, request_body).await {
            Ok(may_use) => (Sending::Unchanged, may_use),
            Err(refusal) => (Sending::Barred(refusal), true),
        };
        let (endpoints, budget) = (Arc::clone(self), Arc::clone(budget));
        let handler = Arc::new(UnknownRequest { endpoints, budget, kind: kind_of(head), may_use_a_model });
        ParsedRequest { handler: Some(handler), ..ParsedRequest::new(vec![operation], sending, api_error()) }
    }

    fn uses_tokens(&self, kind: &str) -> bool {
        let spending = lock(&self.spending);
        spending.contains(kind) || spending.len() >= MAX_SPENDING_KINDS
    }
}

/// Names a request by its method and URL. A name with a digit is likely an ID or a model, and is left out.
fn kind_of(head: &RequestHead) -> String {
    let general = |name: &String| {
        let (resource, method) = name.rsplit_once(':').unwrap_or((name, ""));
        let is_id =
            resource.contains(|c: char| c.is_ascii_digit()) && !MODEL_API_VERSIONS.contains(&resource);
        format!("/{}:{method}", if is_id { "*" } else { resource })
    };
    let path: String = head.location.lenient_names().0.iter().map(general).collect();
    format!("{} {}{path}", head.verb(), head.location.site)
}

/// Whether the body names a model or holds a conversation, or cannot be searched for that.
async fn may_use_a_model(head: &RequestHead, request_body: &mut RequestBody) -> Result<bool, Refusal> {
    // The client of a stream in both directions may wait for the reply before it sends more.
    let may_be_duplex = head.size.is_none() && !head.media_type().ends_with("json");
    if head.websocket || may_be_duplex || head.refuse_compression().is_err() {
        return Ok(true);
    }
    while request_body.read_more().await? {
        if request_body.buffered.len() > SEARCHED_BYTES {
            return Ok(true);
        }
    }
    Ok(SIGNS_OF_A_MODEL.iter().any(|sign| memmem::find(&request_body.buffered, sign.as_bytes()).is_some()))
}

struct UnknownRequest {
    endpoints: Arc<UnknownEndpoints>,
    budget: Arc<TokenBudget>,
    kind: String,
    may_use_a_model: bool,
}

impl Handler for UnknownRequest {
    fn begin<'a>(
        self: Arc<Self>,
        connection: &'a Connection,
        operation: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>> {
        Box::pin(async move {
            let supervisor = Arc::clone(&connection.rules.supervisor);
            if self.endpoints.uses_tokens(&self.kind) {
                self.budget.refuse_if_used_up(&*supervisor)?;
            }
            let counter = UnknownCounter {
                request: self,
                phrase: operation.to_string(),
                supervisor,
                meter: ReplyMeter::default(),
                needs_notice: false,
            };
            Ok(Some(Box::new(UnknownAttempt(Some(counter))) as _))
        })
    }
}

/// Counts one reply, or each message of one WebSocket.
struct UnknownCounter {
    request: Arc<UnknownRequest>,
    phrase: String,
    supervisor: Arc<dyn Supervisor>,
    meter: ReplyMeter,
    /// A model may have worked for the request, and no usage has been reported.
    needs_notice: bool,
}

impl UnknownCounter {
    /// Charges what has been fed to the meter, and starts it again. Returns whether that reported usage.
    fn settle(&mut self) -> bool {
        let mut meter = std::mem::take(&mut self.meter);
        meter.finish();
        let counts = meter.usage.counts;
        if counts.sum() == 0 {
            return false;
        }
        let UnknownRequest { endpoints, budget, kind, .. } = &*self.request;
        if !endpoints.uses_tokens(kind) {
            lock(&endpoints.spending).insert(kind.clone());
        }
        budget.charge(Spending::new(counts.sum(), counts.cached));
        self.needs_notice = false;
        true
    }

    fn feed(&mut self, data: &[u8]) {
        self.meter.feed(data);
    }
}

impl Drop for UnknownCounter {
    fn drop(&mut self) {
        self.settle();
        let UnknownRequest { endpoints, kind, .. } = &*self.request;
        if self.needs_notice && endpoints.announced.get(kind).is_none() {
            endpoints.announced.insert(kind.clone(), ());
            let phrase = &self.phrase;
            self.supervisor.record(&Event::Notice(format!(
                "{phrase} may use a model, and is not counted by `limit tokens`: it is no known endpoint, and its reply reports no usage"
            )));
        }
    }
}

/// The counter is gone once a WebSocket has taken it.
struct UnknownAttempt(Option<UnknownCounter>);

impl UnknownAttempt {
    fn set_may_have_run(&mut self, may_have_run: bool) {
        if let Some(counter) = &mut self.0 {
            counter.needs_notice = may_have_run && counter.request.may_use_a_model;
        }
    }
}

impl Attempt for UnknownAttempt {
    fn sending(&mut self, _: &Request<Body>) {
        self.set_may_have_run(true);
    }

    fn failed(&mut self, was_received: bool) {
        self.set_may_have_run(was_received);
    }

    /// The socket is closed when more arrives after the message that used the limit up.
    fn socket_watcher(&mut self) -> Option<SocketWatcher> {
        let mut counter = self.0.take()?;
        let mut messages = SocketMessages::default();
        let mut has_spent = false;
        Some(Box::new(move |bytes| {
            if has_spent && !bytes.is_empty() {
                counter.request.budget.refuse_if_used_up(&*counter.supervisor).map_err(io::Error::other)?;
            }
            for message in messages.feed(bytes).ok_or(io::ErrorKind::FileTooLarge)? {
                counter.feed(&message);
                has_spent |= counter.settle();
            }
            Ok(())
        }))
    }

    fn reply(
        mut self: Box<Self>,
        response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>> {
        self.set_may_have_run(response.status().is_success());
        let Some(mut counter) = self.0 else { return Box::pin(async { Ok(response) }) };
        counter.meter.usage.read_headers(response.headers());
        let watched = response.map(|body| {
            let body = body.map_frame(move |frame| {
                counter.feed(frame.data_ref().map_or(&[], |data| data));
                frame
            });
            body.boxed()
        });
        Box::pin(async { Ok(watched) })
    }
}
