//! Holds the requests that need approval until someone outside the sandbox answers.
//!
//! A request that gets no answer in time, or that cannot be recorded, is denied.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aee_plan::{Origin, Plan};
use tokio::sync::oneshot;

use crate::event::Event;
use crate::lock;
use crate::question::Question;

/// A request waits this long for its answer, unless the run sets another time.
pub const USUAL_APPROVAL_TIMEOUT: Duration = Duration::from_secs(60);
/// The approval of a download covers the same repository or package for this long.
const DOWNLOAD_TIME: Duration = Duration::from_secs(60);
const MAX_WAITING: usize = 32;
/// A thread that waits without a runtime looks for its answer this often.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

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
    #[error("it needs approval, and none came in {} seconds", .0.as_secs_f64())]
    TimedOut(Duration),
    #[error("{0}")]
    CannotWait(std::io::Error),
}

#[derive(Clone)]
pub enum Answer {
    Rejected,
    /// The request that an `ask` rule holds may go.
    Once,
    /// It may go, and so may the same request under the same rule until the run ends.
    ForTheRun,
    /// The request that no rule decides is to be decided by this plan, which holds for it alone.
    Under(Arc<Plan>),
}

/// Why a request stops waiting before it has an answer.
pub enum Interruption {
    /// Whoever made it is gone.
    Withdrawn,
    /// The rules have changed, and no longer hold it for approval.
    Overtaken,
}

/// The requests that wait for approval. The gateway adds them, and the supervisor answers them.
pub struct Approvals {
    queue: Mutex<ApprovalQueue>,
    timeout: Duration,
}

/// Says which questions an earlier answer stands for: those about one request under one rule.
type QuestionKey = (String, Origin);

#[derive(Default)]
struct ApprovalQueue {
    last_id: u64,
    waiting: BTreeMap<u64, (Question, Instant, oneshot::Sender<Answer>)>,
    /// The answer about each download that was approved, and when it was given.
    downloads: HashMap<QuestionKey, (Answer, Instant)>,
    approved_for_the_run: HashSet<QuestionKey>,
    closed: bool,
}

fn key(question: &Question) -> QuestionKey {
    (question.request.clone(), question.rule.clone())
}

/// A question that has been put. Dropping it withdraws the question, however the wait ends.
pub(crate) struct Asked<'a, Record: Fn(&Event<'_>) -> bool> {
    approvals: &'a Approvals,
    id: u64,
    since: Instant,
    answered: oneshot::Receiver<Answer>,
    record: Record,
}

impl<Record: Fn(&Event<'_>) -> bool> Asked<'_, Record> {
    /// Waits for any answer but a rejection. It can be cancelled and called again, but not after it has returned.
    pub async fn approval(&mut self) -> Result<Answer, NotApproved> {
        let timeout = self.approvals.timeout;
        let answer =
            tokio::time::timeout(timeout.saturating_sub(self.since.elapsed()), &mut self.answered).await;
        self.remove();
        match answer {
            Ok(Ok(Answer::Rejected)) => Err(NotApproved::Rejected),
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) => Err(NotApproved::SandboxEnded),
            Err(_) => Err(NotApproved::TimedOut(timeout)),
        }
    }

    /// Takes the question out of the queue, with no record of a withdrawal.
    pub fn remove(&self) -> Option<Question> {
        lock(&self.approvals.queue).waiting.remove(&self.id).map(|(question, ..)| question)
    }
}

impl<Record: Fn(&Event<'_>) -> bool> Drop for Asked<'_, Record> {
    fn drop(&mut self) {
        if let Some(question) = self.remove() {
            (self.record)(&Event::Withdrawn(self.id, &question));
        }
    }
}

impl Default for Approvals {
    fn default() -> Self {
        Self::new(USUAL_APPROVAL_TIMEOUT)
    }
}

impl Approvals {
    pub fn new(timeout: Duration) -> Self {
        Self { queue: Mutex::default(), timeout }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Returns the questions that wait, oldest first, each with its ID and the time that it has left.
    pub fn waiting(&self) -> Vec<(u64, Question, Duration)> {
        let queue = lock(&self.queue);
        let each = queue.waiting.iter();
        each.map(|(id, (question, since, _))| {
            (*id, question.clone(), self.timeout.saturating_sub(since.elapsed()))
        })
        .collect()
    }

    pub fn question(&self, id: u64) -> Option<Question> {
        lock(&self.queue).waiting.get(&id).map(|(question, ..)| question.clone())
    }

    /// Answers the question with this ID as `decide` says. Returns that answer, or `None` if no such request
    /// waits.
    pub fn answer(&self, id: u64, decide: impl FnOnce(&Question) -> Answer) -> Option<Answer> {
        let (question, _, waiter) = lock(&self.queue).waiting.remove(&id)?;
        let answer = decide(&question);
        let mut queue = lock(&self.queue);
        match answer {
            Answer::ForTheRun => _ = queue.approved_for_the_run.insert(key(&question)),
            Answer::Once | Answer::Under(_) if question.is_download => {
                queue.downloads.retain(|_, (_, since)| since.elapsed() < DOWNLOAD_TIME);
                queue.downloads.insert(key(&question), (answer.clone(), Instant::now()));
            }
            Answer::Once | Answer::Under(_) | Answer::Rejected => {}
        }
        waiter.send(answer.clone()).ok().map(|()| answer)
    }

    /// Denies every request that waits, and every one that comes later.
    pub fn close(&self) {
        let mut queue = lock(&self.queue);
        queue.closed = true;
        queue.waiting.clear();
    }

    /// Puts a question in the queue, unless an earlier answer stands for it.
    pub(crate) fn ask<Record: Fn(&Event<'_>) -> bool>(
        &self,
        question: Question,
        record: Record,
    ) -> Result<Asked<'_, Record>, NotApproved> {
        let (answer, answered) = oneshot::channel();
        let since = Instant::now();
        let mut queue = lock(&self.queue);
        let download =
            queue.downloads.get(&key(&question)).filter(|(_, since)| since.elapsed() < DOWNLOAD_TIME);
        let mut covering = [&question.request].into_iter().chain(&question.covered_by);
        let is_approved =
            |request: &String| queue.approved_for_the_run.contains(&(request.clone(), question.rule.clone()));
        let for_the_run = covering.any(is_approved).then_some(Answer::Once);
        if let Some(earlier) = download.map(|(earlier, _)| earlier.clone()).or(for_the_run) {
            let _ = answer.send(earlier);
            return Ok(Asked { approvals: self, id: 0, since, answered, record });
        } else if queue.closed {
            return Err(NotApproved::SandboxEnded);
        } else if queue.waiting.len() >= MAX_WAITING {
            return Err(NotApproved::QueueFull);
        }
        queue.last_id += 1;
        let id = queue.last_id;
        queue.waiting.insert(id, (question.clone(), since, answer));
        drop(queue);
        let asked = Asked { approvals: self, id, since, answered, record };
        if (asked.record)(&Event::Held(id, &question)) { Ok(asked) } else { Err(NotApproved::NotRecorded) }
    }

    /// Blocks the thread until a request that does not pass through the gateway is approved, or until
    /// `interruption` returns a reason to stop, which is then returned. `body` is shown to the user, and not logged.
    pub fn wait_on_thread(
        &self,
        (request, body): (String, String),
        rule: &Origin,
        record: impl Fn(&Event<'_>) -> bool,
        interruption: impl Fn() -> Option<Interruption>,
    ) -> Result<Option<Interruption>, NotApproved> {
        let mut asked = self.ask(Question { body, ..Question::new(request, rule) }, record)?;
        let outcome = loop {
            match asked.answered.try_recv() {
                Ok(Answer::Rejected) => break Err(NotApproved::Rejected),
                Ok(_) => break Ok(None),
                Err(oneshot::error::TryRecvError::Closed) => break Err(NotApproved::SandboxEnded),
                Err(_) if asked.since.elapsed() >= self.timeout => {
                    break Err(NotApproved::TimedOut(self.timeout));
                }
                Err(_) => {}
            }
            match interruption() {
                // Dropping the question records this.
                Some(Interruption::Withdrawn) => return Ok(Some(Interruption::Withdrawn)),
                Some(other) => break Ok(Some(other)),
                None => std::thread::sleep(POLL_INTERVAL),
            }
        };
        asked.remove();
        outcome
    }

    /// Waits until a request that an `ask` rule holds is approved. The error says why it is denied.
    pub(crate) async fn wait(
        &self,
        question: Question,
        record: impl Fn(&Event<'_>) -> bool,
    ) -> Result<(), NotApproved> {
        self.ask(question, record)?.approval().await.map(drop)
    }
}
