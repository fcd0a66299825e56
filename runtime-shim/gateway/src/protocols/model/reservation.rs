//! Follows one inference request under `limit tokens`: what is reserved for it, how it is changed to fit, and
//! what it costs in the end.

use std::sync::Arc;

use aee_plan::ModelWork;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Map, Value};

use super::account::{Spending, TokenBudget, TokenShare};
use super::apis::TokenCounts;
use super::call::InferenceCall;
use super::maximum::{self, AddedMaximum};
use super::meter::ReplyMeter;
use super::settings;
use super::usage::{StreamFailure, Usage};
use crate::inspect::body::Body;
use crate::inspect::events;
use crate::inspect::protocol::{Attempt, BoxFuture};
use crate::refusal::{BadReply, Refusal};
use crate::{Event, Supervisor};

/// Text has about four bytes a token, and code three.
const BYTES_PER_TOKEN: u64 = 3;
/// At least this many tokens are counted for such an answer if its usage is missing.
const UNREPORTED_ANSWER: u64 = 4096;
/// Anthropic's API answers with this status when it is overloaded.
const STATUS_OVERLOADED: u16 = 529;

/// What we add to a request. It is among the reply's extensions, since the provider may refuse it.
#[derive(Clone, Copy)]
pub struct Additions {
    pub maximum: Option<AddedMaximum>,
    /// We ask for the stream's usage, which the client did not.
    pub asks_for_usage: bool,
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
    added: Additions,
    /// An estimate of the request's input tokens.
    input: u64,
    /// The request's own maximum on its output, cut to its share.
    max_output: Option<u64>,
    progress: Progress,
    meter: ReplyMeter,
}

impl TokenReservation {
    /// Reserves tokens for a request. Returns `None` if there is no limit, or the request uses no tokens.
    /// `wanted` has a maximum only if that is to be tried after one that the provider refused.
    pub async fn open(
        supervisor: &Arc<dyn Supervisor>,
        budget: &Arc<TokenBudget>,
        call: &Arc<InferenceCall>,
        request: String,
        wanted: Additions,
    ) -> Result<Option<Self>, Refusal> {
        if !budget.is_set() || call.endpoint.work == ModelWork::Count {
            return Ok(None);
        }
        let input = (call.bytes as u64).div_ceil(BYTES_PER_TOKEN);
        let share = budget.reserve(call, input, &**supervisor).await?;
        let key = call.api().key_to_add(call.endpoint).filter(|_| call.sets_no_maximum());
        let maximum = key.zip(share.maximum).map(|(key, tokens)| match wanted.maximum {
            Some(retried) => retried.at_most(tokens),
            None => AddedMaximum::first(key, call.default_maximum.map_or(tokens, |usual| usual.min(tokens))),
        });
        let added = Additions { maximum, ..wanted };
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
            meter: ReplyMeter::default(),
        }))
    }

    /// Counts the reply as it passes, and holds none of it back.
    fn count(mut self, mut response: Response<Body>) -> Response<Body> {
        let status = response.status();
        // A busy provider has done no work. Any other error of the server's may have come after the work.
        let is_busy = status == StatusCode::SERVICE_UNAVAILABLE || status.as_u16() == STATUS_OVERLOADED;
        let may_have_run = status.is_success() || status.is_server_error() && !is_busy;
        self.progress = if may_have_run { Progress::Answered } else { Progress::NotRun };
        response.extensions_mut().insert(self.added);
        self.meter.usage.read_headers(response.headers());
        if status.is_server_error() {
            self.max_output = Some(0);
        }
        if events::is_stream(&response) {
            return events::filter_stream(response, self);
        }
        response.map(|body| {
            let watched = body.map_frame(move |frame| {
                self.feed(frame.data_ref().map_or(&[], |data| data));
                frame
            });
            watched.boxed()
        })
    }

    fn feed(&mut self, data: &[u8]) {
        self.meter.feed(data);
    }

    /// Returns the tokens to charge, and whether that is an estimate.
    fn cost(&mut self) -> (u64, bool) {
        self.meter.finish();
        let Usage { counts, events, is_final, failure, written_bytes, .. } = self.meter.usage;
        let TokenCounts { input: reported, output, total, .. } = counts;
        let input = if reported > 0 || is_final && total > 0 { reported } else { self.input };
        let is_whole = is_final && (output + total > 0 || self.max_output == Some(0));
        let written = written_bytes.div_ceil(BYTES_PER_TOKEN);
        let seen = if events > 0 { events.max(written) } else { self.meter.bytes / BYTES_PER_TOKEN };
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
                self.max_output.unwrap_or(unstated).max(events)
            }
        };
        (total.max(input.saturating_add(output.max(most))), true)
    }
}

impl Attempt for TokenReservation {
    /// Returns what to send in place of `body`, if its output must be cut or its usage asked for.
    fn body(&self, body: &[u8]) -> Option<Bytes> {
        let Additions { maximum: added, asks_for_usage } = self.added;
        let maxima = self.call.endpoint.maxima;
        let tokens = added.map(|added| added.tokens).or(self.share.maximum).filter(|_| !maxima.is_empty());
        if tokens.is_none() && !asks_for_usage {
            return None;
        }
        let mut body: Map<String, Value> = serde_json::from_slice(body).ok()?;
        self.call.api().respell(&mut body).ok()?;
        if let Some(tokens) = tokens {
            maximum::lower(&mut body, maxima, tokens, added.map(|added| added.key));
        }
        if asks_for_usage {
            settings::set(&mut body, "stream_options.include_usage", true);
        }
        Some(Value::from(body).to_string().into())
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
        // The event that only reports usage is dropped if we asked for it: the client may not expect one with
        // no choices.
        (!(self.meter.usage.read_event(&data) && self.added.asks_for_usage)).then_some(data)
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
        let counts = self.meter.usage.counts;
        let each = counts.output / self.call.answers;
        let added =
            self.added.maximum.filter(|_| self.call.default_maximum.is_none()).map(|added| added.tokens);
        if added.or(self.share.maximum).is_some_and(|maximum| each >= maximum) {
            let text = format!("the answer of {} was cut short, to stay within `limit tokens`", self.request);
            self.supervisor.record(&Event::Notice(text));
        }
        self.budget.settle(&self.share, Spending::new(cost, counts.cached), each);
    }
}
