//! Keeps a started sandbox's launcher alive through a command's `kill -9 -1` or `pkill -9`.
//!
//! This guards against accidents only. A program that means to can still kill the launcher, and has then
//! ended its own sandbox.

use aee_quota::ProcessTree;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, getpgid, getpid, kill_process};

use crate::caller::Caller;
use crate::{DONE, Reply};

/// The target of `kill` that stands for every process.
const EVERY_PROCESS: i32 = -1;

/// Serves a `kill` that would end or stop the launcher or a keeper, which all are in one process group.
/// Returns `None` for any other. `is_restricted` says that the caller may have given up the right to signal.
pub fn reply(launcher: Pid, caller: &Caller<'_>, is_restricted: bool) -> Option<Reply> {
    let signal =
        Signal::from_named_raw(caller.int_arg(1)).filter(|one| [Signal::KILL, Signal::STOP].contains(one))?;
    let is_shielded = |process: Pid| getpgid(Some(process)) == Ok(launcher);
    match caller.int_arg(0) {
        EVERY_PROCESS if is_restricted => Some(Err(Errno::PERM)),
        EVERY_PROCESS => Some(caller.process_id().and_then(|own| {
            let members = ProcessTree::new(getpid()).members().or(Err(Errno::PERM))?;
            let others = members.into_iter().filter(|member| u64::try_from(*member) != Ok(own));
            for process in others.filter_map(Pid::from_raw).filter(|process| !is_shielded(*process)) {
                let _ = kill_process(process, signal);
            }
            DONE
        })),
        target @ 1.. => Pid::from_raw(target).is_some_and(is_shielded).then_some(Err(Errno::PERM)),
        group => (group == -launcher.as_raw_pid()).then_some(Err(Errno::PERM)),
    }
}
