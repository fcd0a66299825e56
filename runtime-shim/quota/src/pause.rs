//! Pauses every process of the sandbox, in a way that none of them can undo or see.
//!
//! It uses the v2 cgroup freezer, or else ptrace. SIGSTOP would not do: a timer can send SIGCONT, and a shell
//! inside would take its job for stopped.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::Pid;

use crate::cgroup::write;
use crate::tree::{ProcessTree, stat, why_unwatchable};

const FREEZE: &str = "cgroup.freeze";

/// Asks init to stop its tracees (true) or to resume them (false). Returns whether it did.
pub type TraceePauser = Arc<dyn Fn(bool) -> bool + Send + Sync>;

/// The shim's own processes in a sandbox, as a pause needs to know them.
#[derive(Clone)]
pub struct OwnProcesses {
    pub init: Pid,
    pub tracee_pauser: TraceePauser,
    /// The launcher, once it runs. It and its children only wait, and cannot be traced from outside.
    pub launcher: Arc<OnceLock<Pid>>,
}

/// A pause in progress. The sandbox runs again when this is dropped.
pub enum Pause {
    Frozen(PathBuf),
    /// Init stops its own tracees, and a thread of ours traces the other threads. When that thread ends, the
    /// kernel resumes them with their pending signals.
    Traced(TraceePauser, Option<(mpsc::Sender<()>, JoinHandle<()>)>),
}

impl Pause {
    /// Pauses the sandbox. Also returns whether every process was stopped.
    pub fn begin(own: &OwnProcesses, cgroup: Option<&Path>) -> (Self, bool) {
        let OwnProcesses { init, tracee_pauser, launcher } = own.clone();
        if let Some(cgroup) = cgroup.filter(|cgroup| write(&cgroup.join(FREEZE), "1").is_ok()) {
            return (Self::Frozen(cgroup.to_owned()), true);
        }
        let are_tracees_paused = tracee_pauser(true);
        let (release, released) = mpsc::channel();
        let (still, is_still) = mpsc::channel();
        let tracer = std::thread::Builder::new()
            .name("pause".into())
            .spawn(move || trace(init, launcher, still, &released));
        let is_whole = are_tracees_paused
            && is_still.recv_timeout(Duration::from_secs(1)) == Ok(true)
            && why_unwatchable().is_none();
        (Self::Traced(tracee_pauser, tracer.ok().map(|tracer| (release, tracer))), is_whole)
    }
}

/// Stops each of the sandbox's threads, in repeated passes, until `released` closes. Once a pass finds no new
/// thread, it sends on `still` whether all were stopped. A fork that was under way shows in the next pass.
fn trace(init: Pid, launcher: Arc<OnceLock<Pid>>, still: mpsc::Sender<bool>, released: &mpsc::Receiver<()>) {
    let mut tree = ProcessTree::with_launcher(init, launcher);
    let mut seen = HashSet::new();
    let mut still = Some(still);
    let mut is_whole = true;
    loop {
        let members = tree.members().unwrap_or_default();
        // A traced process that was killed cannot be reaped until its tracer lets go.
        if members
            .iter()
            .filter_map(|pid| stat(*pid))
            .all(|process| process.state == 'Z' && process.num_threads == 1)
        {
            return;
        }
        let tasks = members
            .iter()
            .filter(|pid| {
                !tree.is_launcher(**pid) && !stat(**pid).is_some_and(|found| tree.is_launcher(found.ppid))
            })
            .filter_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).ok())
            .flatten()
            .flatten();
        let threads = tasks.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        let mut new = 0;
        for thread in threads.filter(|thread| seen.insert(*thread)) {
            let has_ended = || stat(thread.as_raw_pid()).is_none_or(|found| matches!(found.state, 'Z' | 'X'));
            is_whole &= aee_sys::seize_and_stop(thread).is_ok()
                || has_ended()
                || tracer_of(thread) == Some(init.as_raw_pid());
            new += 1;
        }
        if new == 0
            && let Some(still) = still.take()
        {
            let _ = still.send(is_whole);
        }
        let wait = Duration::from_millis(if new > 0 { 2 } else { 100 });
        if released.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

fn tracer_of(thread: Pid) -> Option<i32> {
    procfs::process::Process::new(thread.as_raw_pid())
        .and_then(|thread| thread.status())
        .ok()
        .map(|status| status.tracerpid)
}

impl Drop for Pause {
    fn drop(&mut self) {
        match self {
            Self::Frozen(cgroup) => drop(write(&cgroup.join(FREEZE), "0")),
            Self::Traced(tracee_pauser, tracer) => {
                tracee_pauser(false);
                if let Some((release, tracer)) = tracer.take() {
                    drop(release);
                    let _ = tracer.join();
                }
            }
        }
    }
}
