//! Remembers a run's latest denials, for `aee-shim top` to show. They are kept whether or not there is a log.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

const MAX_KEPT: usize = 50;

/// One request that was denied, once or more.
#[derive(Clone)]
pub struct RememberedDenial {
    pub request: String,
    pub message: String,
    /// The statements that would allow it, one on each line.
    pub would_allow: Option<String>,
    pub count: u64,
    pub last: Instant,
}

/// The latest distinct denials, newest first.
#[derive(Default)]
pub struct RecentDenials(Mutex<VecDeque<RememberedDenial>>);

impl RecentDenials {
    pub fn note(&self, request: &str, message: &str, would_allow: Option<&str>) {
        let mut all = self.lock();
        let earlier = all.iter().position(|known| known.message == message).and_then(|at| all.remove(at));
        all.push_front(RememberedDenial {
            request: request.to_owned(),
            message: message.to_owned(),
            would_allow: would_allow.map(str::to_owned),
            count: earlier.map_or(1, |earlier| earlier.count + 1),
            last: Instant::now(),
        });
        all.truncate(MAX_KEPT);
    }

    /// Forgets the denials that these statements have lifted.
    pub fn forget(&self, statements: &str) {
        self.lock().retain(|denial| denial.would_allow.as_deref() != Some(statements));
    }

    pub fn all(&self) -> Vec<RememberedDenial> {
        self.lock().iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<RememberedDenial>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
