//! Works out what a call that a signal has interrupted would have returned with no broker and no tracer.
//!
//! The tracer stores that result at the signal's delivery, before the kernel decides whether to restart the
//! call. The constants here are negated, as they are in the result register.

use aee_plan::Instruction;
use aee_sys::{InterruptedCall, Tracee};
use rustix::fs::{FileType, OFlags};
use syscalls::Sysno;

use super::Dispatcher;
use crate::host::network::is_stand_in;
use crate::procfs::{descriptor_mode, procfs_field, read_thread_file};

/// The kernel restarts the call unless a handler without `SA_RESTART` runs.
const ERESTARTSYS: i64 = -512;
/// The kernel restarts the call in any case.
pub const ERESTARTNOINTR: i64 = -513;
/// The kernel restarts the call if no handler runs.
const ERESTARTNOHAND: i64 = -514;
const EINTR: i64 = -4;

/// Returns the result that the call should have, or `None` if its own stands.
pub fn result_after_signal(broker: &Dispatcher, thread: Tracee, call: &InterruptedCall) -> Option<i64> {
    let &InterruptedCall { number, arguments, result } = call;
    if ![ERESTARTSYS, EINTR].contains(&result) {
        return None;
    }
    let name = Sysno::new(number as usize)?.name();
    let waits =
        |program: &[Instruction], verdict| Dispatcher::verdict(program, number, arguments) == Some(verdict);
    let is_brokered =
        waits(&broker.own_filter, Instruction::NOTIFY) || waits(&broker.policy, Instruction::EPERM);
    let may_block = name.starts_with("open") || matches!(name, "creat" | "connect");
    let [first, _, third, fourth, ..] = arguments;
    let thread = thread.0.as_raw_pid().cast_unsigned();
    let fd = first as i32;
    match (result, name) {
        // The broker may have let these continue, and they may then have blocked in the kernel.
        _ if name.starts_with("recv") || name.starts_with("send") || ["read", "write"].contains(&name) => {
            match result {
                _ if !is_brokered => None,
                ERESTARTSYS => never_waits(thread, fd).then_some(ERESTARTNOINTR),
                _ => descriptor_mode(thread, fd).is_ok_and(is_stand_in).then_some(ERESTARTSYS),
            }
        }
        (ERESTARTSYS, _) if is_brokered => Some(ERESTARTNOINTR),
        // The broker gave up a wait for this signal, as the kernel would have.
        (EINTR, _) if is_brokered && may_block => Some(ERESTARTSYS),
        // A traced thread is woken even by a signal that it ignores. A call with a timeout would start that
        // afresh.
        (EINTR, "epoll_wait" | "epoll_pwait") if (fourth as i32) < 0 => Some(ERESTARTNOHAND),
        (EINTR, "rt_sigtimedwait") if third == 0 => Some(ERESTARTNOHAND),
        (EINTR, "semop") => Some(ERESTARTNOHAND),
        (EINTR, "semtimedop") if fourth == 0 => Some(ERESTARTNOHAND),
        _ => None,
    }
}

fn never_waits(thread: u32, fd: i32) -> bool {
    let flags = read_thread_file(thread, &format!("fdinfo/{fd}"))
        .ok()
        .and_then(|facts| procfs_field(&facts, "flags:", 8));
    flags.is_some_and(|flags| flags as u32 & OFlags::NONBLOCK.bits() != 0)
        || descriptor_mode(thread, fd).is_ok_and(|mode| FileType::from_raw_mode(mode).is_file())
}
