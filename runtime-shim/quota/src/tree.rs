//! Finds the sandbox's processes in the host's /proc: they are the descendants of its init.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::Pid;

/// The descendants of the sandbox's init.
pub struct ProcessTree {
    init: i32,
    /// For each process ID, the inode in /proc that tells it from a later process with the same ID, and
    /// whether it is inside the sandbox.
    known: HashMap<i32, (u64, bool)>,
    launcher: Arc<OnceLock<Pid>>,
}

/// Parses a file of /proc. A process may have any bytes in its name, which must not make it unreadable.
pub fn read<T: FromRead>(path: &str) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&std::fs::read(path).ok()?).as_bytes()).ok()
}

/// Reads a process's `stat`. Returns `None` also for a process that is being released, which shows no parent.
pub fn stat(pid: i32) -> Option<Stat> {
    read(&format!("/proc/{pid}/stat")).filter(|found: &Stat| found.num_threads > 0)
}

/// Returns false if /proc belongs to another PID namespace.
pub fn shows_own_processes() -> bool {
    std::fs::read_link("/proc/self")
        .is_ok_and(|own| own.as_os_str() == std::process::id().to_string().as_str())
}

/// Returns the reason, if the sandbox's processes cannot be found in /proc.
pub fn why_unwatchable() -> Option<String> {
    (!shows_own_processes()).then(|| {
        "it must be watched, and /proc belongs to another PID namespace; mount a fresh one".to_owned()
    })
}

impl ProcessTree {
    pub fn new(init: Pid) -> Self {
        Self::with_launcher(init, Arc::default())
    }

    /// `launcher` is where the launcher's process ID is put, once it runs.
    pub fn with_launcher(init: Pid, launcher: Arc<OnceLock<Pid>>) -> Self {
        Self { init: init.as_raw_pid(), known: HashMap::new(), launcher }
    }

    pub fn is_launcher(&self, pid: i32) -> bool {
        self.launcher.get().is_some_and(|launcher| launcher.as_raw_pid() == pid)
    }

    /// Returns the sandbox's processes, without init. A process is read only when it is first seen, so a call
    /// costs little more than listing /proc.
    pub fn members(&mut self) -> io::Result<Vec<i32>> {
        let entries = std::fs::read_dir("/proc")?.flatten();
        let listed: HashMap<i32, u64> = entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())))
            .collect();
        self.known.retain(|pid, (inode, _)| listed.get(pid) == Some(inode));
        for pid in listed.keys() {
            if let Some((line, inside)) = self.ancestry(*pid, true) {
                self.known
                    .extend(line.into_iter().filter_map(|pid| Some((pid, (*listed.get(&pid)?, inside)))));
            }
        }
        Ok(self.known.iter().filter(|(_, (_, inside))| *inside).map(|(pid, _)| *pid).collect())
    }

    /// Returns the members that have not ended.
    pub fn living(&mut self) -> Vec<Pid> {
        let is_living =
            |pid: &i32| stat(*pid).is_some_and(|found| found.state != 'Z' || found.num_threads > 1);
        self.members().into_iter().flatten().filter(is_living).filter_map(Pid::from_raw).collect()
    }

    /// Sleeps for `during`, and returns how many CPUs the sandbox used meanwhile.
    pub fn cpus_used(&mut self, during: Duration) -> Option<f64> {
        let mut ticks = || {
            let all = self.members().ok()?.into_iter().chain([self.init]).filter_map(stat);
            Some(
                all.map(|one| (one.utime + one.stime) as f64 + (one.cutime + one.cstime) as f64).sum::<f64>(),
            )
        };
        let before = ticks()?;
        let started = Instant::now();
        std::thread::sleep(during);
        Some(
            (ticks()? - before).max(0.0)
                / procfs::ticks_per_second() as f64
                / started.elapsed().as_secs_f64(),
        )
    }

    /// Returns whether a process is inside the sandbox, or `None` if there is no such process.
    pub fn contains(&self, pid: i32) -> Option<bool> {
        // /proc may hide other users' processes.
        let hidden = || {
            Pid::from_raw(pid)
                .is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::PERM))
        };
        self.ancestry(pid, false).map(|(_, inside)| inside).or_else(|| hidden().then_some(false))
    }

    /// Returns the process with its ancestors, and whether they are inside the sandbox. With `recall`, the
    /// walk stops at a process that is already known. Returns `None` if one of them ended meanwhile.
    fn ancestry(&self, mut pid: i32, recall: bool) -> Option<(Vec<i32>, bool)> {
        let mut line = Vec::new();
        loop {
            if let Some((_, inside)) = self.known.get(&pid).filter(|_| recall && pid != self.init) {
                return Some((line, *inside));
            }
            line.push(pid);
            pid = match stat(pid) {
                Some(found) => found.ppid,
                // A parent that is still the parent, and cannot be read, is another user's.
                None if let [.., child, _] = line[..]
                    && stat(child)?.ppid == pid =>
                {
                    0
                }
                None => return None,
            };
            if pid == self.init || pid == 0 {
                return Some((line, pid == self.init));
            }
        }
    }
}
