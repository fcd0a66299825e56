//! Signals every process of the sandbox, and none outside it.
//!
//! Init uses `kill(-1)` only where the kernel keeps that inside the sandbox. Elsewhere it walks its
//! descendants in /proc.

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, getppid, kill_process, kill_process_group,
    set_child_subreaper, test_kill_process, wait,
};

use crate::{Context, Failure, SCOPE_ABI, grants};

/// `__WALL`: `wait` also reports children whose exit signal is not SIGCHLD.
pub const WAIT_FOR_ALL: WaitOptions = WaitOptions::from_bits_retain(0x4000_0000);
const REAPED_AT_ONCE: usize = 1024;

/// How init reaches all of the sandbox's processes.
#[derive(Clone, Copy)]
pub enum SignalScope {
    /// `kill(-1)` reaches the sandbox alone: init is PID 1 of a namespace, or Landlock scopes its signals.
    KillAll,
    /// Init is a subreaper, so each process stays its descendant.
    Descendants,
}

impl SignalScope {
    pub fn of_caller() -> Self {
        if getpid().is_init() { Self::KillAll } else { Self::Descendants }
    }

    /// Makes an init that is not PID 1 a subreaper, and scopes its signals with Landlock if the kernel can.
    pub fn become_subreaper(landlock_abi: u32) -> Result<Self, Failure> {
        set_child_subreaper(Some(getpid())).step("adopt the sandbox's orphans")?;
        if landlock_abi < SCOPE_ABI {
            return std::fs::read("/proc/thread-self/children")
                .map(|_| Self::Descendants)
                .step("list a process's children in /proc");
        }
        grants::scope_signals().step("apply the Landlock rules")?;
        // Nothing but this refusal stands between `kill(-1)` and the user's other processes.
        let is_scoped = getppid().is_some_and(|supervisor| test_kill_process(supervisor) == Err(Errno::PERM));
        Ok(if is_scoped { Self::KillAll } else { Self::Descendants })
    }

    pub fn signal(self, signal: Signal) {
        if matches!(self, Self::KillAll) {
            let _ = kill_process_group(Pid::INIT, signal);
            return;
        }
        let mut waiting = children(getpid());
        // Parents are signalled first, so that none is left to replace a child.
        while let Some(process) = waiting.pop() {
            let _ = kill_process(process, signal);
            waiting.extend(children(process));
        }
    }

    /// Kills every process of the sandbox. Returns when init has no child left. `note` gets each status.
    pub fn kill_and_reap(self, mut note: impl FnMut(Pid, WaitStatus)) {
        let mut reap = |options| {
            retry_on_intr(|| wait(WAIT_FOR_ALL | options))
                .map(|child| child.map(|(pid, status)| note(pid, status)))
        };
        let mut reaped = 0;
        loop {
            match reap(WaitOptions::NOHANG) {
                // The count is bounded, so that a stream of dying children cannot put off the next signal.
                Ok(Some(_)) if reaped < REAPED_AT_ONCE => reaped += 1,
                Ok(_) => {
                    reaped = 0;
                    self.signal(Signal::KILL);
                    // A walk of /proc can miss a process that was forked meanwhile, so a blocking wait might
                    // never return.
                    match self {
                        Self::KillAll => drop(reap(WaitOptions::empty())),
                        Self::Descendants => std::thread::sleep(std::time::Duration::from_micros(50)),
                    }
                }
                Err(_) => return,
            }
        }
    }
}

/// Returns the children of every thread of `process`, as /proc lists them.
pub fn children(process: Pid) -> Vec<Pid> {
    let threads =
        std::fs::read_dir(format!("/proc/{}/task", process.as_raw_pid())).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}
