//! `limit processes` where there is no cgroup: counts the sandbox's threads.

use std::time::Duration;

use crate::tree::{Tree, stat};
use crate::watch::{Finding, Meter};

pub const FULL: &str = "no more processes or threads can start";
/// Looks that come quickly after the count has changed.
const QUICK_LOOKS: u32 = 20;

pub struct Processes {
    limit: u64,
    /// RLIMIT_NPROC holds the limit. The kernel does not say when, so the count only finds that out.
    by_kernel: bool,
    count: u64,
    unchanged: u32,
}

impl Processes {
    pub fn new(limit: u64, by_kernel: bool) -> Self {
        Self { limit, by_kernel, count: 0, unchanged: 0 }
    }
}

impl Meter for Processes {
    fn look(&mut self, tree: &mut Tree) -> Finding {
        let count = match tree.members() {
            Ok(members) => {
                members.into_iter().filter_map(stat).map(|process| process.num_threads as u64).sum()
            }
            Err(_) if self.by_kernel => return Finding::Within,
            Err(error) => return Finding::Blind(error.to_string()),
        };
        self.unchanged = if std::mem::replace(&mut self.count, count) == count {
            self.unchanged.saturating_add(1)
        } else {
            0
        };
        match self.by_kernel {
            true => Finding::Held { times: (count >= self.limit).into(), effect: FULL },
            false if count > self.limit => Finding::Over(format!("it had {count} processes and threads")),
            false => Finding::Within,
        }
    }

    fn interval(&self) -> Duration {
        Duration::from_millis(if self.unchanged < QUICK_LOOKS { 10 } else { 100 })
    }
}
