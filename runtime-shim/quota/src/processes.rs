//! `limit processes` where there is no cgroup: counts the sandbox's threads.

use std::time::{Duration, Instant};

use aee_plan::{Origin, Quota};

use crate::tree::{ProcessTree, stat};
use crate::watch::{Meter, MeterReading, Notice};

const FULL: &str = "no more processes or threads can start";
/// Looks that come quickly after the count has changed.
const QUICK_LOOKS: u32 = 20;
/// A run this short may have met the limit between two looks, with no other reason to have started so many.
const SHORT_RUN: Duration = Duration::from_secs(5);

/// What can be told of RLIMIT_NPROC once the command has ended.
pub struct ProcessRlimit {
    pub full: Notice,
    began: Instant,
}

impl ProcessRlimit {
    pub(crate) fn new(quota: Quota, origin: &Origin) -> Self {
        Self { full: Notice::reached(quota, origin, FULL), began: Instant::now() }
    }

    /// For a command that failed after starting this many processes and threads in all, its own included.
    pub fn suspicion(&self, started: u64) -> Option<String> {
        let Notice { quota, origin, .. } = &self.full;
        (started >= quota.amount && self.began.elapsed() < SHORT_RUN).then(|| {
            format!(
                "the command may have met {}, set by {origin}; without a cgroup the kernel does not say",
                quota.statement()
            )
        })
    }
}

pub struct ProcessMeter {
    limit: u64,
    /// RLIMIT_NPROC holds the limit. The kernel does not say when, so the count only finds that out.
    by_kernel: bool,
    count: u64,
    unchanged: u32,
}

impl ProcessMeter {
    pub fn new(limit: u64, by_kernel: bool) -> Self {
        Self { limit, by_kernel, count: 0, unchanged: 0 }
    }
}

impl Meter for ProcessMeter {
    fn read(&mut self, tree: &mut ProcessTree) -> MeterReading {
        let count = match tree.members() {
            Ok(members) => {
                members.into_iter().filter_map(stat).map(|process| process.num_threads as u64).sum()
            }
            Err(_) if self.by_kernel => return MeterReading::Within,
            Err(error) => return MeterReading::Unreadable(error.to_string()),
        };
        self.unchanged = if std::mem::replace(&mut self.count, count) == count {
            self.unchanged.saturating_add(1)
        } else {
            0
        };
        match self.by_kernel {
            true => {
                MeterReading::EnforcedByKernel { times: (count >= self.limit.max(2)).into(), effect: FULL }
            }
            false if count > self.limit => {
                MeterReading::Over(format!("it had {count} processes and threads"))
            }
            false => MeterReading::Within,
        }
    }

    fn used(&self) -> Option<u64> {
        Some(self.count)
    }

    fn interval(&self) -> Duration {
        Duration::from_millis(if self.unchanged < QUICK_LOOKS { 10 } else { 100 })
    }
}
