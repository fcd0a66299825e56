//! Measures `limit processes` where there is no cgroup, by counting the sandbox's threads.
//!
//! RLIMIT_NPROC enforces the limit where it can. The count then only serves to tell the user that it was met.

use std::time::{Duration, Instant};

use aee_plan::{Origin, Quota};

use crate::tree::{ProcessTree, stat};
use crate::watch::{Meter, MeterReading, Notice};

const FULL: &str = "no more processes or threads can start";
/// How many readings come at the short interval after the count has changed.
const QUICK_LOOKS: u32 = 20;
/// A run this short may have met the limit between two readings, and has no other reason to have started so
/// many processes.
const SHORT_RUN: Duration = Duration::from_secs(5);

/// What is needed to tell the user, once the command has ended, that it met RLIMIT_NPROC.
pub struct ProcessRlimit {
    /// The notice to give if init found that no more processes could start.
    pub full: Notice,
    began: Instant,
}

impl ProcessRlimit {
    pub(crate) fn new(quota: Quota, origin: &Origin) -> Self {
        Self { full: Notice::reached(quota, origin, FULL), began: Instant::now() }
    }

    /// Returns a warning if a command that failed may have met the limit. `started` counts all the processes
    /// and threads that it started, its own included.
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

/// Counts the sandbox's threads against the limit.
pub struct ProcessMeter {
    limit: u64,
    /// RLIMIT_NPROC enforces the limit. The kernel does not report a refusal, so the count only detects one.
    by_kernel: bool,
    /// How many of the processes are the shim's own.
    uncounted: u64,
    count: u64,
    unchanged: u32,
}

impl ProcessMeter {
    pub fn new(limit: u64, by_kernel: bool, uncounted: u64) -> Self {
        Self { limit, by_kernel, uncounted, count: 0, unchanged: 0 }
    }
}

impl Meter for ProcessMeter {
    fn read(&mut self, tree: &mut ProcessTree) -> MeterReading {
        let count = match tree.members() {
            Ok(members) => {
                // The kernel counts the launcher's children too, but they are no reason to end a sandbox.
                let counted = members
                    .into_iter()
                    .filter_map(stat)
                    .filter(|found| self.by_kernel || !tree.is_launcher(found.ppid));
                let threads = counted.map(|process| process.num_threads as u64);
                threads.sum::<u64>().saturating_sub(self.uncounted)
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
