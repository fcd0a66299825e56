//! Checks the calls that name another process, which must be one of the sandbox's.
//!
//! The process is named in a register, which cannot change, so these calls may continue once they are
//! checked.

use aee_quota::ProcessTree;
use rustix::io::Errno;
use rustix::process::{Pid, getpgid};

use crate::caller::Caller;
use crate::{CONTINUE, Reply};

/// What the first argument of `setpriority` says the second one is. Those of `ioprio_set` are greater by one.
const PRIO_PROCESS: i32 = 0;
const PRIO_PGRP: i32 = 1;

/// The sandbox's processes, which are init's descendants.
pub struct Processes {
    init: Pid,
    tree: ProcessTree,
}

impl Processes {
    pub fn new(init: Pid) -> Self {
        Self { init, tree: ProcessTree::new(init) }
    }

    /// Returns `None` if the call is not one that names a process.
    pub fn reply(&mut self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        // As for `kill`, the target is a process's ID, or a group's ID negated.
        let target = match name {
            "kill" => caller.int_arg(0),
            "fcntl" => caller.int_arg(2),
            "tkill" | "tgkill" | "rt_sigqueueinfo" | "rt_tgsigqueueinfo" | "prlimit64" => {
                caller.int_arg(0).max(0)
            }
            _ if name.starts_with("sched_set") => caller.int_arg(0).max(0),
            "setpriority" | "ioprio_set" => {
                match caller.int_arg(0) - i32::from(name == "ioprio_set" && caller.int_arg(0) > 0) {
                    PRIO_PROCESS => caller.int_arg(1).max(0),
                    PRIO_PGRP => -caller.int_arg(1).max(0),
                    _ => return Some(Err(Errno::PERM)),
                }
            }
            // In init's group, a signal to one's own group would reach init.
            "setpgid" => {
                return Some(if caller.int_arg(1) == self.init.as_raw_pid() {
                    Err(Errno::PERM)
                } else {
                    CONTINUE
                });
            }
            _ => return None,
        };
        Some(match self.is_own(target) {
            Some(true) => CONTINUE,
            Some(false) => Err(Errno::PERM),
            None => Err(Errno::SRCH),
        })
    }

    /// Returns whether the target is the sandbox's, or `None` if there is no such process or group.
    fn is_own(&mut self, target: i32) -> Option<bool> {
        match target {
            0 => Some(true),
            -1 => Some(false),
            // The lookup can fail if an ancestor ends during it. That ancestor is not in the second one.
            1.. => self.tree.contains(target).or_else(|| self.tree.contains(target)),
            // A group lies within one session, and every session that the sandbox is in is its own.
            _ => {
                let group = Pid::from_raw(target.checked_neg()?).filter(|group| *group != self.init)?;
                let members = self.tree.members().ok()?;
                members.into_iter().any(|member| getpgid(Pid::from_raw(member)) == Ok(group)).then_some(true)
            }
        }
    }
}
