//! Keeps the account of `limit tokens`: one allowance for every model that the sandbox uses.
//!
//! A request's cost is known only at its end. So each reserves the most that it could take, and one that
//! would then not fit waits for those under way. One that does not fit by itself has its output cut to what
//! is left. Each limit weighs cached tokens in its own way, and the one with the least left decides.

use aee_plan::{Limit, Plan, Resource};
use tokio::sync::watch;

use super::call::InferenceCall;
use crate::refusal::Refusal;
use crate::{Event, Supervisor};

/// This many tokens are reserved for an answer with no maximum, unless a longer one has been seen.
const LONGEST_ANSWER: u64 = 128 << 10;

#[derive(Clone, Copy, Default)]
pub struct Spending {
    fresh: u64,
    /// The input tokens that were read from the provider's cache.
    cached: u64,
}

impl Spending {
    pub fn new(total: u64, cached: u64) -> Self {
        Self { fresh: total.saturating_sub(cached), cached: cached.min(total) }
    }

    fn under(self, limit: &Limit) -> u64 {
        let weigh = |percent: u8| self.cached.saturating_mul(percent.into()).div_ceil(100);
        self.fresh.saturating_add(limit.cached_percent().map_or(self.cached, weigh))
    }

    fn add(&mut self, more: Self) {
        self.fresh = self.fresh.saturating_add(more.fresh);
        self.cached = self.cached.saturating_add(more.cached);
    }
}

#[derive(Default)]
pub struct TokenBudget(watch::Sender<TokenAccount>);

#[derive(Default)]
struct TokenAccount {
    limits: Vec<Limit>,
    spent: Spending,
    reserved: u64,
    longest_answer: u64,
}

/// The tokens that one request may take.
pub struct TokenShare {
    pub tokens: u64,
    /// The maximum that each of its answers must be given, if their own would not fit.
    pub maximum: Option<u64>,
}

enum Shortage {
    /// The request may fit once those under way have ended.
    ForNow,
    /// The request can never fit.
    ForGood,
}

impl TokenBudget {
    /// Takes the limits of `plan`. What has been spent stays spent, and counts against them.
    pub fn set(&self, plan: &Plan) {
        let limits = plan.lowest_limits().into_iter();
        let limits = limits.filter(|limit| limit.parts().0.resource == Resource::Tokens).cloned().collect();
        self.0.send_modify(|account| account.limits = limits);
    }

    pub fn is_set(&self) -> bool {
        !self.0.borrow().limits.is_empty()
    }

    /// Returns the tokens that are spent, as `limit` counts them.
    pub fn spent(&self, limit: &Limit) -> u64 {
        self.0.borrow().spent.under(limit)
    }

    /// Waits until the request fits, and reserves its share. `input` is an estimate of its input tokens.
    pub async fn reserve(
        &self,
        call: &InferenceCall,
        input: u64,
        supervisor: &dyn Supervisor,
    ) -> Result<TokenShare, Refusal> {
        let mut changes = self.0.subscribe();
        loop {
            let mut found = Err(Shortage::ForNow);
            self.0.send_if_modified(|account| {
                found = account.share(call, input);
                account.reserved += found.as_ref().map_or(0, |share| share.tokens);
                // A reservation makes room for nobody, so the requests that wait are not woken.
                false
            });
            match found {
                Ok(share) => return Ok(share),
                Err(Shortage::ForNow) if changes.changed().await.is_ok() => {}
                Err(Shortage::ForNow | Shortage::ForGood) => return Err(self.refuse(supervisor)),
            }
        }
    }

    /// Gives `share` back, and charges the request's real cost. `answer` is the length of each of its answers.
    pub fn settle(&self, share: &TokenShare, cost: Spending, answer: u64) {
        self.0.send_modify(|account| {
            account.spent.add(cost);
            account.reserved -= share.tokens;
            account.longest_answer = account.longest_answer.max(answer);
        });
    }

    /// Charges a request that had reserved nothing.
    pub fn charge(&self, cost: Spending) {
        self.0.send_modify(|account| account.spent.add(cost));
    }

    pub fn refuse_if_used_up(&self, supervisor: &dyn Supervisor) -> Result<(), Refusal> {
        let left = self.0.borrow().left();
        if left == 0 { Err(self.refuse(supervisor)) } else { Ok(()) }
    }

    /// Reports that the limit with the least left is reached, and words the refusal.
    fn refuse(&self, supervisor: &dyn Supervisor) -> Refusal {
        let tightest = self.0.borrow().tightest().cloned();
        let Some(limit) = tightest else {
            return Refusal::forbidden("it could use more tokens than can be counted");
        };
        let (quota, origin) = limit.parts();
        supervisor.record(&Event::OverLimit(quota, origin));
        let (spent, statement) = (self.spent(&limit), limit.statement());
        Refusal::forbidden(format!(
            "{spent} tokens are used, which leaves too few for it under `{statement}` at {origin}; to allow it, raise that limit"
        ))
    }
}

impl TokenAccount {
    fn left_under(&self, limit: &Limit) -> u64 {
        limit.parts().0.amount.saturating_sub(self.spent.under(limit))
    }

    fn tightest(&self) -> Option<&Limit> {
        self.limits.iter().min_by_key(|limit| self.left_under(limit))
    }

    /// There is no limit only if a reload has taken it away from a request that waits.
    fn left(&self) -> u64 {
        self.tightest().map_or(u64::MAX, |limit| self.left_under(limit))
    }

    fn share(&self, call: &InferenceCall, input: u64) -> Result<TokenShare, Shortage> {
        let unstated = call.answers.saturating_mul(self.longest_answer.max(LONGEST_ANSWER));
        let wanted = input.saturating_add(call.max_output.unwrap_or(unstated));
        let left = self.left();
        let each = left.saturating_sub(input) / call.answers;
        match left.checked_sub(wanted) {
            Some(spare) if spare >= self.reserved => Ok(TokenShare { tokens: wanted, maximum: None }),
            // Compacting a conversation takes no maximum, and writes far less than it reads.
            None if each < call.least_maximum || call.endpoint.maxima.is_empty() && each < input => {
                Err(Shortage::ForGood)
            }
            None if self.reserved == 0 => Ok(TokenShare { tokens: left, maximum: Some(each) }),
            _ => Err(Shortage::ForNow),
        }
    }
}
