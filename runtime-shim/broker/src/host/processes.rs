//! Calls that name another process, which must be one of the sandbox's.
//!
//! The process is named in a register, which cannot change, so these calls may go on once they are checked.

use aee_quota::Tree;
use rustix::io::Errno;
use rustix::process::{Pid, getpgid};

use crate::caller::Caller;
use crate::{CONTINUE, Reply};

pub struct Processes {
    init: Pid,
    tree: Tree,
}

impl Processes {
    pub fn new(init: Pid) -> Self {
        Self { init, tree: Tree::new(init) }
    }

    pub fn reply(&mut self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        // A process's ID, or a group's made negative.
        let target = match name {
            "kill" => caller.int_arg(0),
            "fcntl" => caller.int_arg(2),
            "tkill" | "tgkill" | "rt_sigqueueinfo" | "rt_tgsigqueueinfo" | "prlimit64" => {
                caller.int_arg(0).max(0)
            }
            _ if name.starts_with("sched_set") => caller.int_arg(0).max(0),
            "setpriority" | "ioprio_set" => {
                match caller.int_arg(0) - i32::from(name == "ioprio_set" && caller.int_arg(0) > 0) {
                    0 => caller.int_arg(1).max(0),
                    1 => -caller.int_arg(1).max(0),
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

    /// `None` if there is no such process or group.
    fn is_own(&mut self, target: i32) -> Option<bool> {
        match target {
            0 => Some(true),
            -1 => Some(false),
            // An ancestor that ends during one look is no longer in the next.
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
