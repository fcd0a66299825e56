//! Keeps to the Landlock rules that a program inside has put on itself, as Codex and aee do.
//!
//! The broker would otherwise open for such a program what it has given up.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::Pid;

use super::resolve::list;
use crate::caller::Caller;
use crate::{GO_ON, Reply, errno, lock};

/// The flag of `landlock_restrict_self` that restricts every thread of the process.
const ALL_THREADS: u64 = 8;

type Rulesets = Vec<Arc<OwnedFd>>;

#[derive(Default)]
pub struct Domains {
    by_thread: Mutex<HashMap<u32, Rulesets>>,
    are_any: AtomicBool,
}

impl Domains {
    pub fn are_any(&self) -> bool {
        self.are_any.load(Ordering::SeqCst)
    }

    pub(super) fn restrict(&self, caller: &Caller<'_>) -> Reply {
        // Without a ruleset, the call only says what to log.
        if caller.int(0) == -1 {
            return GO_ON;
        }
        let unsupported = |errno| if errno == Errno::BADF { errno } else { Errno::OPNOTSUPP };
        let mut rulesets = self.of(caller.call.thread);
        rulesets.push(Arc::new(caller.copy_of_descriptor(caller.int(0)).map_err(unsupported)?));
        within(&rulesets, || Ok(()))?;
        let mut threads = vec![caller.call.thread];
        if caller.word(1) & ALL_THREADS != 0 {
            let all = list(caller.open_entry("task", OFlags::DIRECTORY | OFlags::CLOEXEC)?)?;
            threads.extend(all.iter().filter_map(|(name, _)| name.to_str()?.parse::<u32>().ok()));
        }
        self.are_any.store(true, Ordering::SeqCst);
        lock(&self.by_thread).extend(threads.into_iter().map(|thread| (thread, rulesets.clone())));
        GO_ON
    }

    pub fn inherit(&self, parent: Pid, child: Pid) {
        let rulesets = self.of(parent.as_raw_pid().cast_unsigned());
        if !rulesets.is_empty() {
            lock(&self.by_thread).insert(child.as_raw_pid().cast_unsigned(), rulesets);
        }
    }

    pub(super) fn forget(&self, thread: u32) {
        lock(&self.by_thread).remove(&thread);
    }

    fn of(&self, thread: u32) -> Rulesets {
        self.are_any().then(|| lock(&self.by_thread).get(&thread).cloned()).flatten().unwrap_or_default()
    }

    /// Makes a system call with no more rights than `thread` has left.
    pub(super) fn run<T: Send>(
        &self,
        thread: u32,
        call: impl FnOnce() -> Result<T, Errno> + Send,
    ) -> Result<T, Errno> {
        let rulesets = self.of(thread);
        if rulesets.is_empty() { call() } else { within(&rulesets, call) }
    }
}

/// A thread cannot leave a domain, so each call gets one of its own.
fn within<T: Send>(rulesets: &Rulesets, call: impl FnOnce() -> Result<T, Errno> + Send) -> Result<T, Errno> {
    let restricted = || {
        rulesets
            .iter()
            .try_for_each(|ruleset| aee_sys::enter_landlock_domain(ruleset.as_fd()))
            .map_err(errno)?;
        call()
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, restricted)
            .map_err(errno)?
            .join()
            .unwrap_or(Err(Errno::IO))
    })
}
