//! `limit tokens`: one allowance for every model that the sandbox uses.
//!
//! A request's cost is known only at its end. So each sets aside what it might take, and one that
//! would then not fit waits for those under way. Sending many at once passes the limit no further than one does.

use std::sync::{Arc, Mutex};

use aee_plan::{Origin, Quota};
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use tokio::sync::watch;

use super::call::{Call, Work};
use super::usage::Usage;
use crate::inspect::body::{Body, MAX_LARGE_BYTES};
use crate::inspect::claim::Refusal;
use crate::inspect::events;
use crate::{Event, Shared, lock};

/// Text has about four bytes a token, and code three.
const BYTES_A_TOKEN: u64 = 3;
/// For a request that sets no maximum: what is set aside, and the least that is counted if its usage is missing.
const UNSTATED_OUTPUT: [u64; 2] = [32_768, 4096];

#[derive(Default)]
pub struct Budget {
    limit: Mutex<Option<(Quota, Origin)>>,
    account: watch::Sender<Account>,
}

#[derive(Default)]
struct Account {
    spent: u64,
    set_aside: u128,
}

impl Budget {
    pub fn set(&self, limit: Option<(Quota, &Origin)>) {
        *lock(&self.limit) = limit.map(|(quota, origin)| (quota, origin.clone()));
    }

    pub fn is_set(&self) -> bool {
        lock(&self.limit).is_some()
    }

    pub fn spent(&self) -> u64 {
        self.account.borrow().spent
    }
}

/// One request's share. It is settled when dropped, however the request ends.
pub struct Tab {
    shared: Arc<Shared>,
    request: String,
    set_aside: u64,
    /// Estimated, and the request's own maximum.
    input: u64,
    most_output: Option<u64>,
    adds_usage: bool,
    /// False while it is known that no model ran.
    may_have_run: bool,
    usage: Usage,
    /// Of a reply that is not a stream.
    body: Vec<u8>,
    events: u64,
}

impl Tab {
    /// `None` if there is no limit, or the request uses no tokens.
    pub async fn open(shared: &Arc<Shared>, call: &Call, request: String) -> Result<Option<Self>, Refusal> {
        let (limit, account) = (lock(&shared.budget.limit).clone(), &shared.budget.account);
        let Some((quota, origin)) = limit.as_ref().filter(|_| call.endpoint.work != Work::Count) else {
            return Ok(None);
        };
        let input = (call.bytes as u64).div_ceil(BYTES_A_TOKEN);
        let most_output = call.most_output;
        let set_aside = input.saturating_add(most_output.unwrap_or(UNSTATED_OUTPUT[0]));
        let take = |account: &mut Account| {
            let fits = u128::from(account.spent) + account.set_aside < quota.amount.into();
            account.set_aside += if fits { set_aside.into() } else { 0 };
            fits
        };
        let mut changes = account.subscribe();
        while !account.send_if_modified(take) {
            let spent = changes.borrow_and_update().spent;
            if spent >= quota.amount || changes.changed().await.is_err() {
                shared.supervisor.record(&Event::OverLimit(*quota, origin));
                let statement = quota.statement();
                return Err(Refusal::forbidden(format!(
                    "{spent} tokens are used, which reaches `{statement}` at {origin}; to allow it, raise that limit"
                )));
            }
        }
        let (shared, adds_usage, (may_have_run, usage, body, events)) =
            (Arc::clone(shared), call.adds_usage, Default::default());
        Ok(Some(Self {
            shared,
            request,
            set_aside,
            input,
            most_output,
            adds_usage,
            may_have_run,
            usage,
            body,
            events,
        }))
    }

    pub fn set_sent(&mut self, is_sent: bool) {
        self.may_have_run = is_sent;
    }

    /// Counts the reply as it passes, and holds none of it back.
    pub fn count(mut self, response: Response<Body>) -> Response<Body> {
        let status = response.status();
        // 529 is Anthropic's "overloaded". Any other error of the server's may have come after the work.
        let is_busy = status == StatusCode::SERVICE_UNAVAILABLE || status.as_u16() == 529;
        self.may_have_run = status.is_success() || status.is_server_error() && !is_busy;
        if status.is_server_error() {
            self.most_output = Some(0);
        }
        if events::is_stream(&response) {
            return events::through(response, self);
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

    /// And whether that is an estimate.
    fn cost(&mut self) -> (u64, bool) {
        if !self.body.is_empty() {
            self.usage.read_whole(&self.body);
        }
        let Usage { input, output, total, is_final } = self.usage;
        let input = if input > 0 || is_final && total > 0 { input } else { self.input };
        let seen = self.events.max(self.body.len() as u64 / BYTES_A_TOKEN);
        let is_whole = is_final && (output + total > 0 || self.most_output == Some(0));
        match self.most_output.unwrap_or(seen.max(UNSTATED_OUTPUT[1])) {
            _ if is_whole => (total.max(input + output), false),
            _ if !self.may_have_run => (0, false),
            most => (total.max(input.saturating_add(output.max(most).max(self.events))), true),
        }
    }
}

impl events::Reader for Tab {
    fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>> {
        self.events += 1;
        // A client that did not ask for that event may not expect one with no choices.
        (!(self.usage.read_event(&data) && self.adds_usage)).then_some(data)
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        let (cost, is_estimate) = self.cost();
        if is_estimate {
            let text = format!(
                "the usage of {} is missing or was cut off, so {cost} tokens are counted for it",
                self.request
            );
            self.shared.supervisor.record(&Event::Notice(text));
        }
        self.shared.budget.account.send_modify(|account| {
            (account.spent, account.set_aside) =
                (account.spent.saturating_add(cost), account.set_aside - u128::from(self.set_aside));
        });
    }
}
