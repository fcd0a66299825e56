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
use crate::{CONTINUE, Reply, errno, lock, returns};

/// The flag of `landlock_restrict_self` that restricts every thread of the process.
const LANDLOCK_RESTRICT_SELF_TSYNC: u64 = 8;

/// The most that the kernel reads of a `landlock_ruleset_attr`.
const MAX_ATTRIBUTE_BYTES: usize = 4096;
const MAX_CREATED_RULESETS: usize = 1024;

type Rulesets = Vec<Arc<OwnedFd>>;

/// The Landlock rulesets that each thread has restricted itself with.
#[derive(Default)]
pub struct LandlockDomains {
    by_thread: Mutex<HashMap<u32, Rulesets>>,
    any_exist: AtomicBool,
    /// The rulesets that the broker created for callers, by process and descriptor. They are used where
    /// `pidfd_getfd` is refused.
    made: Mutex<HashMap<(u64, i32), Arc<OwnedFd>>>,
}

impl LandlockDomains {
    pub fn any_exist(&self) -> bool {
        self.any_exist.load(Ordering::SeqCst)
    }

    /// Serves `landlock_create_ruleset`, and keeps a copy of the ruleset.
    pub(super) fn create_ruleset(&self, caller: &Caller<'_>) -> Reply {
        let size = caller.arg(1) as usize;
        let mut made = lock(&self.made);
        if size > MAX_ATTRIBUTE_BYTES || made.len() >= MAX_CREATED_RULESETS {
            return CONTINUE;
        }
        let ruleset = aee_sys::create_landlock_ruleset(&caller.read(caller.arg(0), size)?).map_err(errno)?;
        let process = caller.process_id()?;
        let fd = caller.give(&ruleset, None, true)?;
        made.insert((process, fd), Arc::new(ruleset));
        returns(fd as usize)
    }

    /// Returns the ruleset that the first argument names. A program may create it and then fork, so its
    /// parent's counts too.
    pub(super) fn ruleset_of(&self, caller: &Caller<'_>) -> Result<Arc<OwnedFd>, Errno> {
        let made = |procfs_field| {
            lock(&self.made).get(&(caller.status_field(procfs_field, 10).ok()?, caller.int_arg(0))).cloned()
        };
        match caller.copy_of_descriptor(caller.int_arg(0)) {
            Ok(ruleset) => Ok(Arc::new(ruleset)),
            Err(Errno::BADF) => Err(Errno::BADF),
            Err(_) => made("Tgid:").or_else(|| made("PPid:")).ok_or(Errno::OPNOTSUPP),
        }
    }

    /// Serves `landlock_restrict_self`: notes the ruleset, and lets the call continue.
    pub(super) fn restrict(&self, caller: &Caller<'_>) -> Reply {
        // Without a ruleset, the call only says what to log.
        if caller.int_arg(0) == -1 {
            return CONTINUE;
        }
        let mut rulesets = self.rulesets_of_thread(caller.call.thread);
        rulesets.push(self.ruleset_of(caller)?);
        run_in_domain(&rulesets, || Ok(()))?;
        let mut threads = vec![caller.call.thread];
        if caller.arg(1) & LANDLOCK_RESTRICT_SELF_TSYNC != 0 {
            let all = list(caller.open_proc_entry("task", OFlags::DIRECTORY | OFlags::CLOEXEC)?)?;
            threads.extend(all.iter().filter_map(|(name, _)| name.to_str()?.parse::<u32>().ok()));
        }
        self.any_exist.store(true, Ordering::SeqCst);
        lock(&self.by_thread).extend(threads.into_iter().map(|thread| (thread, rulesets.clone())));
        CONTINUE
    }

    pub fn inherit(&self, parent: Pid, child: Pid) {
        let rulesets = self.rulesets_of_thread(parent.as_raw_pid().cast_unsigned());
        if !rulesets.is_empty() {
            lock(&self.by_thread).insert(child.as_raw_pid().cast_unsigned(), rulesets);
        }
    }

    pub(super) fn forget(&self, thread: u32) {
        lock(&self.by_thread).remove(&thread);
        lock(&self.made).retain(|(process, _), _| *process != u64::from(thread));
    }

    fn rulesets_of_thread(&self, thread: u32) -> Rulesets {
        self.any_exist().then(|| lock(&self.by_thread).get(&thread).cloned()).flatten().unwrap_or_default()
    }

    /// Makes a system call with no more rights than `thread` has left.
    pub(super) fn run<T: Send>(
        &self,
        thread: u32,
        call: impl FnOnce() -> Result<T, Errno> + Send,
    ) -> Result<T, Errno> {
        let rulesets = self.rulesets_of_thread(thread);
        if rulesets.is_empty() { call() } else { run_in_domain(&rulesets, call) }
    }
}

/// Runs `call` under the rulesets. A thread cannot leave a Landlock domain, so each call gets a new thread.
fn run_in_domain<T: Send>(
    rulesets: &Rulesets,
    call: impl FnOnce() -> Result<T, Errno> + Send,
) -> Result<T, Errno> {
    let restricted = || {
        for ruleset in rulesets {
            aee_sys::enter_landlock_domain(ruleset.as_fd()).map_err(errno)?;
        }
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
