//! Follows a tree of processes with `ptrace`, without ever stopping at a system call.

use std::io;

use rustix::process::Pid;

use crate::check;

/// A thread that the calling thread traces.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pub Pid);

#[derive(Clone, Copy)]
pub enum Resume {
    /// With the signal to deliver, or 0.
    Run(i32),
    /// It stays stopped, as by job control, until SIGCONT.
    Listen,
    /// It is no longer traced, and gets this signal, or none for 0.
    Detach(i32),
}

/// The system call that a signal found a thread in.
pub struct InterruptedCall {
    pub number: u32,
    pub arguments: [u64; 6],
    /// A negative errno, or one of the kernel's codes for restarting.
    pub result: i64,
}

impl Tracee {
    /// Its descendants are traced too, and all are killed if the tracer ends.
    pub fn seize(self, stops_at_exec: bool) -> io::Result<()> {
        let forks = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
        let exec = if stops_at_exec { libc::PTRACE_O_TRACEEXEC } else { 0 };
        self.request(libc::PTRACE_SEIZE, (forks | exec | libc::PTRACE_O_EXITKILL) as usize)
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT, 0)
    }

    pub fn resume(self, how: Resume) -> io::Result<()> {
        match how {
            Resume::Run(signal) => self.request(libc::PTRACE_CONT, signal as usize),
            Resume::Listen => self.request(libc::PTRACE_LISTEN, 0),
            Resume::Detach(signal) => self.request(libc::PTRACE_DETACH, signal as usize),
        }
    }

    /// At a fork, the new thread. At an exec, the ID that the thread had before.
    pub fn other_thread(self) -> Option<Self> {
        let mut id: libc::c_ulong = 0;
        // SAFETY: this request writes one unsigned long.
        check(unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, self.0.as_raw_pid(), 0usize, &raw mut id) })
            .ok()?;
        Pid::from_raw(id as i32).map(Self)
    }

    /// For a thread that is stopped at a signal: has `rewrite` choose another result for its call.
    #[cfg(target_arch = "x86_64")]
    pub fn rewrite_result(self, rewrite: impl FnOnce(&InterruptedCall) -> Option<i64>) -> io::Result<()> {
        // SAFETY: the registers are plain integers.
        let mut all: libc::user_regs_struct = unsafe { std::mem::zeroed() };
        // SAFETY: `all` has the layout that this request writes.
        check(unsafe { libc::ptrace(libc::PTRACE_GETREGS, self.0.as_raw_pid(), 0usize, &raw mut all) })?;
        // Outside a system call, the number is -1.
        let Ok(number) = u32::try_from(all.orig_rax) else { return Ok(()) };
        let arguments = [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9];
        let Some(result) = rewrite(&InterruptedCall { number, arguments, result: all.rax.cast_signed() })
        else {
            return Ok(());
        };
        all.rax = result.cast_unsigned();
        // SAFETY: `all` has the layout that this request reads.
        check(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.0.as_raw_pid(), 0usize, &raw const all) })
            .map(drop)
    }

    /// Here the kernel has settled whether to restart the call before a tracer hears of the signal.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn rewrite_result(self, _: impl FnOnce(&InterruptedCall) -> Option<i64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn request(self, request: impl Into<i64>, data: usize) -> io::Result<()> {
        // SAFETY: only requests whose data is a number, and no pointer, are passed here.
        check(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), self.0.as_raw_pid(), 0usize, data) })
            .map(drop)
    }
}
