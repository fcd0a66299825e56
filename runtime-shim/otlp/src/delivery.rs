//! Decides when each batch is sent, sent again, or given up.
//!
//! Batches go one at a time, so records arrive in order. While the run lasts, one is tried until it has
//! arrived or is refused. Once the run has ended, there are only a few seconds left for all of them.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::client::{Client, PostError, no_answer};
use crate::encoding;
use crate::queue::{Batches, LossNotice};

/// A batch that is not full waits this long for more records.
const BATCH_DELAY: Duration = Duration::from_millis(200);
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A longer `Retry-After` is cut to this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const FLUSH_TIME: Duration = Duration::from_secs(3);
/// Once the run has ended, a batch is tried this often at most, so a collector that is down costs little time.
const TRIES_AFTER_THE_END: u32 = 3;

pub struct Delivery {
    client: Client,
    batches: Batches,
    loss: Arc<LossNotice>,
    closing: watch::Receiver<bool>,
    /// Why the last try at the present batch failed.
    last_error: Option<PostError>,
}

impl Delivery {
    pub fn new(
        client: Client,
        batches: Batches,
        loss: Arc<LossNotice>,
        closing: watch::Receiver<bool>,
    ) -> Self {
        Self { client, batches, loss, closing, last_error: None }
    }

    /// Returns once the run has ended, and the queue is empty or has been given up.
    pub async fn run(mut self) {
        let closing = self.closing.clone();
        let deadline = async {
            closed(closing).await;
            sleep(FLUSH_TIME).await;
        };
        let is_done = tokio::select! {
            is_done = self.send_all() => is_done,
            () = deadline => false,
        };
        if !is_done {
            self.loss.say(self.last_error.unwrap_or_else(|| no_answer().into()));
        }
    }

    /// Returns false if it gave up.
    async fn send_all(&mut self) -> bool {
        loop {
            let first = tokio::select! {
                biased;
                first = self.batches.first() => first,
                () = closed(self.closing.clone()) => None,
            };
            let Some(first) = first else { return true };
            if !self.batches.has_full_batch() {
                self.sleep_while_running(BATCH_DELAY).await;
            }
            let body = encoding::request(&self.batches.fill(first));
            if !self.send(body.into()).await {
                return false;
            }
        }
    }

    /// Sends one batch until the collector has taken or refused it. Returns false if it gave up.
    async fn send(&mut self, body: Bytes) -> bool {
        let mut backoff = FIRST_BACKOFF;
        let mut late_tries = 0;
        loop {
            let has_ended = *self.closing.borrow();
            late_tries += u32::from(has_ended);
            let result = self.client.post(body.clone()).await;
            self.last_error = result.err();
            let asked_wait = match self.last_error {
                None => return true,
                Some(PostError::Connection(_)) => None,
                Some(PostError::Busy { retry_after, .. }) => retry_after,
                Some(PostError::Refused(_) | PostError::PartlyRejected(_)) => {
                    if let Some(error) = self.last_error.take() {
                        self.loss.say(error);
                    }
                    return true;
                }
            };
            match asked_wait {
                _ if late_tries >= TRIES_AFTER_THE_END => return false,
                Some(wait) => sleep(wait.clamp(FIRST_BACKOFF, MAX_RETRY_AFTER)).await,
                None if has_ended => sleep(with_jitter(FIRST_BACKOFF)).await,
                None => self.sleep_while_running(with_jitter(backoff)).await,
            }
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    async fn sleep_while_running(&self, time: Duration) {
        let _ = tokio::time::timeout(time, closed(self.closing.clone())).await;
    }
}

/// Completes once the run has ended.
async fn closed(mut closing: watch::Receiver<bool>) {
    let _ = closing.wait_for(|closing| *closing).await;
}

/// Returns a random time between half of `time` and all of it, so that many sandboxes do not try together.
fn with_jitter(time: Duration) -> Duration {
    let fraction = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
    time.mul_f64((1.0 + fraction) / 2.0)
}
