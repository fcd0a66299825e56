//! Decides whether a sandbox gets a launcher, without which `exec` cannot join it.

use aee_confine::{CHANNEL_RECEIVE_FLAGS, CHANNEL_SEND_FLAGS};
use aee_plan::{Architecture, Instruction};
use syscalls::Sysno;

use crate::options::Options;

const PR_SET_DUMPABLE: u64 = 4;
const PR_SET_NAME: u64 = 15;

/// Why a sandbox has no launcher.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum NoLauncher {
    #[error("it has no control socket")]
    Unreachable,
    #[error(
        "its policy does not allow syscall {0}, which it takes to start further commands; for the everyday system calls, add: use std.base"
    )]
    Forbidden(Sysno),
}

/// Checks the calls that a launcher makes before any command is asked of it. If the policy refused one, the
/// user would hear of a denial that is none of their command's.
pub fn check(options: &Options) -> Result<(), NoLauncher> {
    options.source.as_ref().ok_or(NoLauncher::Unreachable)?;
    let calls = [
        (Sysno::clone, [aee_sys::SIBLING_CLONE_FLAGS, 0, 0]),
        (Sysno::prctl, [PR_SET_DUMPABLE, 1, 0]),
        (Sysno::prctl, [PR_SET_NAME, 1, 0]),
        (Sysno::sendmsg, [3, 1, CHANNEL_SEND_FLAGS.bits().into()]),
        (Sysno::recvmsg, [3, 1, CHANNEL_RECEIVE_FLAGS.bits().into()]),
    ];
    let whatever_the_arguments = [
        Sysno::rt_sigprocmask,
        Sysno::rt_sigaction,
        Sysno::fcntl,
        Sysno::close,
        Sysno::close_range,
        Sysno::setsid,
        Sysno::brk,
    ];
    let is_allowed = |(call, [first, second, third]): &(Sysno, [u64; 3])| {
        let (filter, number) = (&options.plan.seccomp.program, call.id().cast_unsigned());
        aee_plan::verdict(
            filter,
            Architecture::NATIVE.audit_number(),
            number,
            [*first, *second, *third, 0, 0, 0],
        ) == Some(Instruction::ALLOW)
    };
    let mut all = calls.into_iter().chain(whatever_the_arguments.map(|call| (call, [1; 3])));
    all.find(|call| !is_allowed(call)).map_or(Ok(()), |(call, _)| Err(NoLauncher::Forbidden(call)))
}
