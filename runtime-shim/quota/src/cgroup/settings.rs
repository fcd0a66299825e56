//! The files of each cgroup controller, in v1 and v2: those that set a limit, and those that show its effect.

use std::io;
use std::path::{Path, PathBuf};

use aee_plan::{Quota, Resource};
use rustix::io::Errno;

use super::group::write;
use crate::tree::ProcessTree;
use crate::watch::{Meter, MeterReading};

const PERIOD_MICROSECONDS: u64 = 100_000;
/// The kernel's least `cpu.cfs_quota_us`.
const MIN_QUOTA_MICROSECONDS: u64 = 1000;
/// `limit cpu` counts in thousandths of a CPU.
const UNITS_PER_CPU: u64 = 1000;

/// Returns the name of the cgroup controller that limits `resource`, if one does.
pub fn controller(resource: Resource) -> Option<&'static str> {
    match resource {
        Resource::Memory => Some("memory"),
        Resource::Cpu => Some("cpu"),
        Resource::Processes => Some("pids"),
        Resource::Time | Resource::GpuMemory | Resource::GpuCompute | Resource::Upload | Resource::Tokens => {
            None
        }
    }
}

/// A limit that a cgroup enforces. As a meter, it only reports what the kernel has done.
pub struct CgroupLimit {
    cgroup: PathBuf,
    unified: bool,
    quota: Quota,
    /// How many of the cgroup's processes are the shim's own.
    uncounted: u64,
}

impl CgroupLimit {
    pub fn set(cgroup: &Path, unified: bool, quota: Quota, uncounted: u64) -> io::Result<Self> {
        let set = |name: &str, value: &dyn ToString| write(&cgroup.join(name), &value.to_string());
        let unless = |harmless: Errno, result: io::Result<()>| match result {
            Err(error) if Errno::from_io_error(&error) == Some(harmless) => Ok(()),
            other => other,
        };
        let amount = quota.amount;
        let runtime = amount.saturating_mul(PERIOD_MICROSECONDS) / UNITS_PER_CPU;
        match (quota.resource, unified) {
            // Swap would stretch the limit. A kernel that does not count it has no file for it.
            (Resource::Memory, true) => {
                set("memory.max", &amount).and(unless(Errno::NOENT, set("memory.swap.max", &0)))
            }
            (Resource::Memory, false) => set("memory.limit_in_bytes", &amount)
                .and(set("memory.memsw.limit_in_bytes", &amount).or_else(|_| set("memory.swappiness", &0)))
                // If `oom_kill_disable` were inherited as 1, the sandbox would hang at its limit.
                .and(set("memory.oom_control", &0)),
            (Resource::Cpu, true) => set("cpu.max", &format!("{runtime} {PERIOD_MICROSECONDS}")),
            // v1 refuses a quota above that of a cgroup further up, which then holds the sandbox to less.
            (Resource::Cpu, false) if runtime >= MIN_QUOTA_MICROSECONDS => {
                set("cpu.cfs_period_us", &PERIOD_MICROSECONDS)
                    .and(unless(Errno::INVAL, set("cpu.cfs_quota_us", &runtime)))
            }
            (Resource::Processes, _) => set("pids.max", &(amount + uncounted)),
            _ => Err(Errno::INVAL.into()),
        }?;
        Ok(Self { cgroup: cgroup.to_owned(), unified, quota, uncounted })
    }

    /// Returns the number after `key` on its line of `file`, or 0 if this kernel does not report it.
    fn count(&self, file: &str, key: &str) -> io::Result<u64> {
        let text = std::fs::read_to_string(self.cgroup.join(file))?;
        Ok(text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0))
    }

    /// Returns how often the limit has stopped something, and the words that describe the effect.
    fn effects(&self) -> io::Result<(u64, &'static str)> {
        const KILLED: &str = "the kernel killed a process";
        // `oom_kill` also counts kills for which the whole host was out of memory. So a kill is blamed on the
        // limit only if the cgroup met it (v2) or came near it (v1).
        Ok(match (self.quota.resource, self.unified) {
            (Resource::Memory, true) => {
                (self.count("memory.events", "oom_kill ")?.min(self.count("memory.events", "oom ")?), KILLED)
            }
            (Resource::Memory, false) => {
                let kills = self.count("memory.oom_control", "oom_kill ")?;
                let peak = self
                    .count("memory.memsw.max_usage_in_bytes", "")
                    .or_else(|_| self.count("memory.max_usage_in_bytes", ""))?;
                (if peak >= self.quota.amount / 4 * 3 { kills } else { 0 }, KILLED)
            }
            (Resource::Cpu, unified) => {
                // This read fails if the controller was taken away. `cpu.stat` would not show that, since v2
                // keeps it.
                self.count(if unified { "cpu.max" } else { "cpu.cfs_quota_us" }, "")?;
                (self.count("cpu.stat", "nr_throttled ")?.min(1), "the sandbox is being slowed")
            }
            _ => (self.count("pids.events", "max ")?, "a new process or thread was refused"),
        })
    }
}

impl Meter for CgroupLimit {
    fn used(&self) -> Option<u64> {
        let file = match self.quota.resource {
            Resource::Memory if self.unified => "memory.current",
            Resource::Memory => "memory.usage_in_bytes",
            Resource::Processes => {
                return self.count("pids.current", "").ok().map(|count| count.saturating_sub(self.uncounted));
            }
            _ => return None,
        };
        self.count(file, "").ok()
    }

    fn read(&mut self, _: &mut ProcessTree) -> MeterReading {
        match self.effects() {
            Ok((times, effect)) => MeterReading::EnforcedByKernel { times, effect },
            Err(error) => MeterReading::Unreadable(format!("its cgroup was changed from outside: {error}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroup(files: &[&str]) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        for name in files {
            std::fs::write(directory.path().join(name), "").unwrap();
        }
        directory
    }

    #[test]
    fn v2_limits_go_to_their_files() {
        let group = cgroup(&["memory.max", "memory.swap.max", "cpu.max", "pids.max"]);
        for (resource, amount) in
            [(Resource::Memory, 1 << 30), (Resource::Cpu, 1500), (Resource::Processes, 64)]
        {
            CgroupLimit::set(group.path(), true, Quota { resource, amount }, 0).unwrap();
        }
        let read = |name| std::fs::read_to_string(group.path().join(name)).unwrap();
        assert_eq!(
            ["memory.max", "memory.swap.max", "cpu.max", "pids.max"].map(read),
            ["1073741824", "0", "150000 100000", "64"]
        );
    }

    #[test]
    fn a_missing_controller_is_an_error_and_missing_swap_is_not() {
        let group = cgroup(&["memory.max"]);
        assert!(
            CgroupLimit::set(group.path(), true, Quota { resource: Resource::Memory, amount: 1 << 30 }, 0)
                .is_ok()
        );
        assert!(
            CgroupLimit::set(group.path(), true, Quota { resource: Resource::Cpu, amount: 500 }, 0).is_err()
        );
    }

    #[test]
    fn a_cpu_controller_that_is_taken_away_is_noticed() {
        let group = cgroup(&["cpu.max", "cpu.stat"]);
        let held =
            CgroupLimit::set(group.path(), true, Quota { resource: Resource::Cpu, amount: 500 }, 0).unwrap();
        assert!(held.effects().is_ok());
        std::fs::remove_file(group.path().join("cpu.max")).unwrap();
        assert!(held.effects().is_err());
    }

    #[test]
    fn v2_blames_the_limit_only_for_its_own_kills() {
        let group = cgroup(&["memory.max"]);
        let held =
            CgroupLimit::set(group.path(), true, Quota { resource: Resource::Memory, amount: 1 << 30 }, 0)
                .unwrap();
        assert!(held.effects().is_err(), "a controller that was taken away");
        for (events, kills) in
            [("max 9\noom 0\noom_kill 1\n", 0), ("max 9\noom 3\noom_kill 2\noom_group_kill 0\n", 2)]
        {
            std::fs::write(group.path().join("memory.events"), events).unwrap();
            assert_eq!(held.effects().unwrap().0, kills);
        }
    }
}
