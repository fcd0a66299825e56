//! Remembers a run's latest denials, for `aee-shim top` to show, and passes each new one to the commands
//! that `exec` runs. They are kept whether or not there is a log.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use aee_plan::Origin;
use rustix::event::{EventfdFlags, eventfd};

const MAX_KEPT: usize = 50;
/// One feed passes on this many distinct denials, and no more.
const MAX_FED: usize = 100;

/// One request that was denied, once or more.
#[derive(Clone)]
pub struct RememberedDenial {
    pub request: String,
    pub message: String,
    /// The deciding rule as `file:line`, or `default`.
    pub rule: String,
    /// The statements that would allow it, one on each line.
    pub would_allow: Option<String>,
    pub count: u64,
    pub last: Instant,
}

/// A run's denials. Any thread may add one.
#[derive(Default)]
pub struct RecentDenials {
    /// The latest distinct ones, newest first.
    latest: Mutex<VecDeque<RememberedDenial>>,
    feeds: Mutex<Vec<Weak<DenialFeed>>>,
}

/// The distinct denials since some moment. Its descriptor is readable when `take` has more.
pub struct DenialFeed {
    /// Every denial so far, and how many of them have been taken.
    denials: Mutex<(Vec<RememberedDenial>, usize)>,
    wakeup: OwnedFd,
}

impl RecentDenials {
    pub fn note(&self, request: &str, message: &str, rule: Option<&Origin>, would_allow: Option<&str>) {
        let mut all = lock(&self.latest);
        let earlier = all.iter().position(|known| known.message == message).and_then(|at| all.remove(at));
        let denial = RememberedDenial {
            request: request.to_owned(),
            message: message.to_owned(),
            rule: rule.map_or("default", |origin| &origin.rule).to_owned(),
            would_allow: would_allow.map(str::to_owned),
            count: earlier.map_or(1, |earlier| earlier.count + 1),
            last: Instant::now(),
        };
        for feed in lock(&self.feeds).iter().filter_map(Weak::upgrade) {
            feed.add(&denial);
        }
        all.push_front(denial);
        all.truncate(MAX_KEPT);
    }

    /// Forgets the denials that these statements have lifted.
    pub fn forget(&self, statements: &str) {
        lock(&self.latest).retain(|denial| denial.would_allow.as_deref() != Some(statements));
    }

    pub fn all(&self) -> Vec<RememberedDenial> {
        lock(&self.latest).iter().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.latest).is_empty()
    }

    /// Returns a feed of the denials from now on.
    pub fn follow(&self) -> io::Result<Arc<DenialFeed>> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let feed = Arc::new(DenialFeed { denials: Mutex::default(), wakeup });
        let mut feeds = lock(&self.feeds);
        feeds.retain(|feed| feed.strong_count() > 0);
        feeds.push(Arc::downgrade(&feed));
        Ok(feed)
    }
}

impl DenialFeed {
    fn add(&self, denial: &RememberedDenial) {
        let (all, _) = &mut *lock(&self.denials);
        if all.len() < MAX_FED && all.iter().all(|known| known.message != denial.message) {
            all.push(denial.clone());
            let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
        }
    }

    /// Returns the denials that have come since the last call, oldest first.
    pub fn take(&self) -> Vec<RememberedDenial> {
        let (all, taken) = &mut *lock(&self.denials);
        let _ = rustix::io::read(&self.wakeup, &mut [0; size_of::<u64>()]);
        all.iter().skip(std::mem::replace(taken, all.len())).cloned().collect()
    }
}

impl AsFd for DenialFeed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
