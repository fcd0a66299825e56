//! Gives one denial to a client that looks for a package's module by asking for every start of its path.
//!
//! The gateway cannot tell which of them is the module without sending them. So each is denied as the longest, and
//! a `transitive` rule for that one allows the shorter ones.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

/// The client sends its probes at once, so they all arrive within this time.
const SPREAD: Duration = Duration::from_millis(150);
const MAX_REMEMBERED: usize = 64;

/// The latest names that were probed, and that no rule decides.
#[derive(Default)]
pub struct Probes(Mutex<VecDeque<(String, Instant)>>);

impl Probes {
    /// Waits for the other probes, and returns the longest name that `name` starts.
    pub async fn longest(&self, name: &str) -> Option<String> {
        {
            let mut recent = lock(&self.0);
            recent.truncate(MAX_REMEMBERED);
            recent.push_front((name.to_owned(), Instant::now()));
        }
        tokio::time::sleep(SPREAD).await;
        let recent = lock(&self.0);
        let longer =
            recent.iter().filter(|(other, time)| is_parent(name, other) && time.elapsed() < SPREAD * 2);
        longer.map(|(other, _)| other).max_by_key(|other| other.len()).cloned()
    }
}

pub fn is_parent(name: &str, of: &str) -> bool {
    of.strip_prefix(name).is_some_and(|rest| rest.starts_with('/'))
}
