//! Implements `limit tokens`: one allowance for every model that the sandbox uses.
//!
//! A request's cost is known only at its end. So each reserves the most that it could take, and one that
//! would then not fit waits for those under way. One that does not fit by itself has its output cut to what
//! is left.

use std::sync::{Arc, Mutex};

use aee_plan::{ModelWork, Origin, Quota};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::sync::watch;

use super::call::InferenceCall;
use super::maximum::{AddedMaximum, lowered};
use super::usage::{StreamFailure, Usage};
use crate::inspect::body::{Body, MAX_LARGE_BYTES};
use crate::inspect::events;
use crate::inspect::protocol::{Attempt, BoxFuture};
use crate::refusal::{BadReply, Refusal};
use crate::{Event, Supervisor, lock};

/// Text has about four bytes a token, and code three.
const BYTES_PER_TOKEN: u64 = 3;
/// This many tokens are reserved for an answer with no maximum, unless a longer one has been seen.
const LONGEST_ANSWER: u64 = 128 << 10;
/// At least this many tokens are counted for such an answer if its usage is missing.
const UNREPORTED_ANSWER: u64 = 4096;
/// Anthropic's API answers with this status when it is overloaded.
const STATUS_OVERLOADED: u16 = 529;

#[derive(Default)]
pub struct TokenBudget {
    limit: Mutex<Option<(Quota, Origin)>>,
    account: watch::Sender<TokenAccount>,
}

#[derive(Default)]
struct TokenAccount {
    spent: u64,
    reserved: u64,
    longest_answer: u64,
}

impl TokenBudget {
    pub fn set(&self, limit: Option<(Quota, &Origin)>) {
        *lock(&self.limit) = limit.map(|(quota, origin)| (quota, origin.clone()));
    }

    pub fn is_set(&self) -> bool {
        lock(&self.limit).is_some()
    }

    pub fn spent(&self) -> u64 {
        self.account.borrow().spent
    }

    /// Waits until the request fits, and reserves its share. If it never can, the error has the tokens that
    /// are spent.
    async fn reserve(&self, call: &InferenceCall, input: u64, limit: u64) -> Result<TokenShare, u64> {
        let mut changes = self.account.subscribe();
        loop {
            let mut found = Err(Shortage::ForNow);
            self.account.send_if_modified(|account| {
                found = account.share(call, input, limit);
                account.reserved += found.as_ref().map_or(0, |share| share.tokens);
                // A reservation makes room for nobody, so the requests that wait are not woken.
                false
            });
            match found {
                Ok(share) => return Ok(share),
                Err(Shortage::ForGood(spent)) => return Err(spent),
                Err(Shortage::ForNow) => changes.changed().await.map_err(|_| self.spent())?,
            }
        }
    }
}

/// The tokens that one request may take.
struct TokenShare {
    tokens: u64,
    /// The maximum that each of its answers must be given, if their own would not fit.
    maximum: Option<u64>,
}

enum Shortage {
    /// The request may fit once those under way have ended.
    ForNow,
    /// The request can never fit, since this many tokens are spent.
    ForGood(u64),
}

impl TokenAccount {
    fn share(&self, call: &InferenceCall, input: u64, limit: u64) -> Result<TokenShare, Shortage> {
        let unstated = call.answers.saturating_mul(self.longest_answer.max(LONGEST_ANSWER));
        let wanted = input.saturating_add(call.max_output.unwrap_or(unstated));
        let left = limit.saturating_sub(self.spent);
        let each = left.saturating_sub(input) / call.answers;
        match left.checked_sub(wanted) {
            Some(spare) if spare >= self.reserved => Ok(TokenShare { tokens: wanted, maximum: None }),
            // Compacting a conversation takes no maximum, and writes far less than it reads.
            None if each < call.least_maximum || call.endpoint.maxima.is_empty() && each < input => {
                Err(Shortage::ForGood(self.spent))
            }
            None if self.reserved == 0 => Ok(TokenShare { tokens: left, maximum: Some(each) }),
            _ => Err(Shortage::ForNow),
        }
    }
}

/// How far a request has come.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// It is known that no model ran.
    NotRun,
    /// A model may be writing an answer that nobody will read.
    Sent,
    Answered,
}

/// One request's share of the budget. Its real cost is charged when it is dropped, however the request ends.
pub struct TokenReservation {
    supervisor: Arc<dyn Supervisor>,
    budget: Arc<TokenBudget>,
    call: Arc<InferenceCall>,
    request: String,
    share: TokenShare,
    added: Option<AddedMaximum>,
    /// An estimate of the request's input tokens.
    input: u64,
    /// The request's own maximum on its output, cut to its share.
    max_output: Option<u64>,
    progress: Progress,
    usage: Usage,
    /// The reply's body, if it is not a stream.
    body: Vec<u8>,
    events: u64,
}

impl TokenReservation {
    /// Reserves tokens for a request. Returns `None` if there is no limit, or the request uses no tokens.
    /// `retried` is the maximum to try after one that the provider refused.
    pub async fn open(
        supervisor: &Arc<dyn Supervisor>,
        budget: &Arc<TokenBudget>,
        call: &Arc<InferenceCall>,
        request: String,
        retried: Option<AddedMaximum>,
    ) -> Result<Option<Self>, Refusal> {
        let limit = lock(&budget.limit).clone();
        let Some((quota, origin)) = limit.as_ref().filter(|_| call.endpoint.work != ModelWork::Count) else {
            return Ok(None);
        };
        let input = (call.bytes as u64).div_ceil(BYTES_PER_TOKEN);
        let share = budget.reserve(call, input, quota.amount).await.map_err(|spent| {
            supervisor.record(&Event::OverLimit(*quota, origin));
            let statement = quota.statement();
            Refusal::forbidden(format!(
                "{spent} tokens are used, which leaves too few for it under `{statement}` at {origin}; to allow it, raise that limit"
            ))
        })?;
        let key = call.endpoint.maxima.first().filter(|_| call.sets_no_maximum());
        let added = key.zip(share.maximum).map(|(key, tokens)| match retried {
            Some(retried) => retried.at_most(tokens),
            None => AddedMaximum::first(key, call.default_maximum.map_or(tokens, |usual| usual.min(tokens))),
        });
        let max_output = call.max_output.map(|most| most.min(share.tokens.saturating_sub(input)));
        Ok(Some(Self {
            supervisor: Arc::clone(supervisor),
            budget: Arc::clone(budget),
            call: Arc::clone(call),
            request,
            share,
            added,
            input,
            max_output,
            progress: Progress::NotRun,
            usage: Usage::default(),
            body: Vec::new(),
            events: 0,
        }))
    }

    /// Counts the reply as it passes, and holds none of it back.
    fn count(mut self, mut response: Response<Body>) -> Response<Body> {
        let status = response.status();
        // A busy provider has done no work. Any other error of the server's may have come after the work.
        let is_busy = status == StatusCode::SERVICE_UNAVAILABLE || status.as_u16() == STATUS_OVERLOADED;
        let may_have_run = status.is_success() || status.is_server_error() && !is_busy;
        self.progress = if may_have_run { Progress::Answered } else { Progress::NotRun };
        if let Some(added) = self.added {
            response.extensions_mut().insert(added);
        }
        if status.is_server_error() {
            self.max_output = Some(0);
        }
        if events::is_stream(&response) {
            return events::filter_stream(response, self);
        }
        response.map(|body| {
            let watched = body.map_frame(move |frame| {
                self.keep(frame.data_ref().map_or(&[], |data| data));
                frame
            });
            watched.boxed()
        })
    }

    fn keep(&mut self, data: &[u8]) {
        self.body.extend(data.iter().take(MAX_LARGE_BYTES - self.body.len()));
    }

    /// Returns the tokens to charge, and whether that is an estimate.
    fn cost(&mut self) -> (u64, bool) {
        if !self.body.is_empty() {
            self.usage.read_whole(&self.body);
        }
        let Usage { input: reported, output, total, is_final, failure, written_bytes } = self.usage;
        let input = if reported > 0 || is_final && total > 0 { reported } else { self.input };
        let is_whole = is_final && (output + total > 0 || self.max_output == Some(0));
        let written = written_bytes.div_ceil(BYTES_PER_TOKEN);
        let seen = self.events.max(written).max(self.body.len() as u64 / BYTES_PER_TOKEN);
        let most = match (self.progress, failure) {
            _ if is_whole => return (total.max(input + output), false),
            (Progress::NotRun, _) => return (0, false),
            (_, Some(StreamFailure::Busy)) if written == 0 => return (total.max(reported + output), false),
            // The provider has stopped, so all that it wrote has been seen.
            (_, Some(_)) => written,
            // A provider stops a stream when its client leaves, but may finish any other answer.
            (Progress::Sent, None) if !self.call.streams => self.share.tokens.saturating_sub(self.input),
            (Progress::Sent | Progress::Answered, None) => {
                let unstated = seen.max(UNREPORTED_ANSWER).min(self.share.tokens.saturating_sub(self.input));
                self.max_output.unwrap_or(unstated).max(self.events)
            }
        };
        (total.max(input.saturating_add(output.max(most))), true)
    }
}

impl Attempt for TokenReservation {
    /// Returns what to send in place of `body`, if its output must be cut.
    fn body(&self, body: &[u8]) -> Option<Bytes> {
        let tokens = self.added.map(|added| added.tokens).or(self.share.maximum)?;
        lowered(body, self.call.endpoint.maxima, tokens, self.added.map(|added| added.key))
    }

    fn sending(&mut self, _: &Request<Body>) {
        self.progress = Progress::Sent;
    }

    fn failed(&mut self, was_received: bool) {
        self.progress = if was_received { Progress::Answered } else { Progress::NotRun };
    }

    fn reply(
        self: Box<Self>,
        response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>> {
        Box::pin(async { Ok(self.count(response)) })
    }
}

impl events::EventFilter for TokenReservation {
    fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>> {
        self.events += 1;
        // The event that only reports usage is dropped if we asked for it: the client may not expect one with
        // no choices.
        (!(self.usage.read_event(&data) && self.call.adds_usage)).then_some(data)
    }
}

impl Drop for TokenReservation {
    fn drop(&mut self) {
        let (cost, is_estimate) = self.cost();
        if is_estimate {
            let text = format!(
                "the usage of {} is missing or was cut off, so {cost} tokens are counted for it",
                self.request
            );
            self.supervisor.record(&Event::Notice(text));
        }
        let each = self.usage.output / self.call.answers;
        let added = self.added.filter(|_| self.call.default_maximum.is_none()).map(|added| added.tokens);
        if added.or(self.share.maximum).is_some_and(|maximum| each >= maximum) {
            let text = format!("the answer of {} was cut short, to stay within `limit tokens`", self.request);
            self.supervisor.record(&Event::Notice(text));
        }
        self.budget.account.send_modify(|account| {
            account.spent = account.spent.saturating_add(cost);
            account.reserved -= self.share.tokens;
            account.longest_answer = account.longest_answer.max(each);
        });
    }
}
