//! Holds the requests that an `ask` rule matches until someone outside the sandbox answers.
//!
//! A request that gets no answer in time, or that cannot be recorded, is denied.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::event::Event;
use crate::lock;
use crate::question::Question;

const APPROVAL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_WAITING: usize = 32;

/// Why a request that needed approval is denied. The text follows "denied REQUEST: ".
#[derive(Debug, thiserror::Error)]
pub enum NotApproved {
    #[error("the sandbox ended before it was approved")]
    SandboxEnded,
    #[error("{MAX_WAITING} requests already wait for approval")]
    QueueFull,
    #[error("it could not be written to the audit log")]
    NotRecorded,
    #[error("it needs approval, and was rejected")]
    Rejected,
    #[error("it needs approval, and none came in {} seconds", APPROVAL_TIMEOUT.as_secs())]
    TimedOut,
    #[error("{0}")]
    CannotWait(std::io::Error),
}

/// The requests that wait for approval. The gateway adds them, and the supervisor answers them.
#[derive(Default)]
pub struct Approvals(Mutex<ApprovalQueue>);

#[derive(Default)]
struct ApprovalQueue {
    last_id: u64,
    waiting: BTreeMap<u64, (Question, Instant, oneshot::Sender<bool>)>,
    /// When each download was approved, by its request.
    downloads: HashMap<String, Instant>,
    closed: bool,
}

/// A question's entry in the queue. Dropping it withdraws the question, however the wait ends.
struct QueueEntry<'a> {
    approvals: &'a Approvals,
    id: u64,
    record: &'a (dyn Fn(&Event<'_>) -> bool + Sync),
}

impl QueueEntry<'_> {
    fn remove(&self) -> Option<Question> {
        lock(&self.approvals.0).waiting.remove(&self.id).map(|(question, ..)| question)
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        if let Some(question) = self.remove() {
            (self.record)(&Event::Withdrawn(self.id, &question));
        }
    }
}

impl Approvals {
    /// Returns the questions that wait, oldest first, each with its ID and the time that it has left.
    pub fn waiting(&self) -> Vec<(u64, Question, Duration)> {
        let queue = lock(&self.0);
        let each = queue.waiting.iter();
        each.map(|(id, (question, since, _))| {
            (*id, question.clone(), APPROVAL_TIMEOUT.saturating_sub(since.elapsed()))
        })
        .collect()
    }

    /// Answers the question with this ID as `decide` says. Returns that answer, or `None` if no such request
    /// waits.
    pub fn answer(&self, id: u64, decide: impl FnOnce(&Question) -> bool) -> Option<bool> {
        let (question, _, waiter) = lock(&self.0).waiting.remove(&id)?;
        let approved = decide(&question);
        if approved && question.is_download {
            let downloads = &mut lock(&self.0).downloads;
            downloads.retain(|_, since| since.elapsed() < APPROVAL_TIMEOUT);
            downloads.insert(question.request, Instant::now());
        }
        waiter.send(approved).ok().map(|()| approved)
    }

    /// Denies every request that waits, and every one that comes later.
    pub fn close(&self) {
        let mut queue = lock(&self.0);
        queue.closed = true;
        queue.waiting.clear();
    }

    /// Waits until the question is approved. The error says why the request is denied.
    pub(crate) async fn wait(
        &self,
        question: Question,
        record: impl Fn(&Event<'_>) -> bool + Sync,
    ) -> Result<(), NotApproved> {
        let (answer, answered) = oneshot::channel();
        let entry = {
            let mut queue = lock(&self.0);
            if queue.downloads.get(&question.request).is_some_and(|since| since.elapsed() < APPROVAL_TIMEOUT)
            {
                return Ok(());
            } else if queue.closed {
                return Err(NotApproved::SandboxEnded);
            } else if queue.waiting.len() >= MAX_WAITING {
                return Err(NotApproved::QueueFull);
            }
            queue.last_id += 1;
            let id = queue.last_id;
            queue.waiting.insert(id, (question.clone(), Instant::now(), answer));
            QueueEntry { approvals: self, id, record: &record }
        };
        if !record(&Event::Held(entry.id, &question)) {
            return Err(NotApproved::NotRecorded);
        }
        let answer = tokio::time::timeout(APPROVAL_TIMEOUT, answered).await;
        entry.remove();
        match answer {
            Ok(Ok(true)) => Ok(()),
            Ok(Ok(false)) => Err(NotApproved::Rejected),
            Ok(Err(_)) => Err(NotApproved::SandboxEnded),
            Err(_) => Err(NotApproved::TimedOut),
        }
    }
}
