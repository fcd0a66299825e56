//! Follows a tree of processes with `ptrace`, and reads and changes a stopped thread's registers.
//!
//! The kernel takes requests only from the thread that seized the tracee.

use std::io;

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::check;

/// The signal that a syscall-enter-stop or syscall-exit-stop reports, under `PTRACE_O_TRACESYSGOOD`.
pub const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// A thread that the calling thread traces.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pub Pid);

/// How a stopped tracee goes on.
#[derive(Clone, Copy)]
pub enum Resume {
    /// The tracee runs, and gets this signal, or none for 0.
    Run(i32),
    /// The tracee runs as for `Run`, and stops at the next entry to or exit from a system call.
    RunToSyscall(i32),
    /// The tracee stays stopped, as by job control, until SIGCONT.
    Listen,
    /// The tracee is no longer traced, and gets this signal, or none for 0.
    Detach(i32),
}

/// The system call that a thread was in when a signal arrived.
pub struct InterruptedCall {
    pub number: u32,
    pub arguments: [u64; 6],
    /// A negative errno, or one of the kernel's codes for restarting.
    pub result: i64,
}

/// A stopped tracee's general-purpose registers.
pub struct Registers(libc::user_regs_struct);

#[cfg(target_arch = "x86_64")]
impl Registers {
    /// Returns the system call's number, which is -1 outside a system call.
    pub fn call_number(&self) -> u64 {
        self.0.orig_rax
    }

    pub fn arguments(&mut self) -> [&mut u64; 6] {
        let all = &mut self.0;
        [&mut all.rdi, &mut all.rsi, &mut all.rdx, &mut all.r10, &mut all.r8, &mut all.r9]
    }

    pub fn stack_pointer(&mut self) -> &mut u64 {
        &mut self.0.rsp
    }

    pub fn result(&mut self) -> &mut u64 {
        &mut self.0.rax
    }

    pub fn instruction_pointer(&mut self) -> &mut u64 {
        &mut self.0.rip
    }
}

#[cfg(target_arch = "aarch64")]
impl Registers {
    pub fn call_number(&self) -> u64 {
        self.0.regs[8]
    }

    pub fn arguments(&mut self) -> [&mut u64; 6] {
        let [a, b, c, d, e, f, ..] = &mut self.0.regs;
        [a, b, c, d, e, f]
    }

    pub fn stack_pointer(&mut self) -> &mut u64 {
        &mut self.0.sp
    }

    /// The result shares its register with the first argument.
    pub fn result(&mut self) -> &mut u64 {
        &mut self.0.regs[0]
    }

    pub fn instruction_pointer(&mut self) -> &mut u64 {
        &mut self.0.pc
    }
}

/// Returns whether this process may trace its children. A container's filter or a security module may forbid
/// that, and a tracer that follows our forks has taken them already.
pub fn can_trace_children() -> bool {
    // SAFETY: this request takes no pointer, so it touches none of our memory.
    let try_it = || (unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) } != 0).into();
    // A signal would stop the traced child, and not end it.
    let Ok(child) = crate::process::fork(|| {
        crate::signal::block_all_signals();
        try_it()
    }) else {
        return false;
    };
    let ended = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    ended.ok().flatten().is_some_and(|(_, status)| status.exit_status() == Some(0))
}

impl Tracee {
    /// Starts to trace the thread. Its later descendants are traced too, and all are killed if the tracer
    /// ends.
    pub fn seize(self, stops_at_exec: bool) -> io::Result<()> {
        let forks = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
        let exec = if stops_at_exec { libc::PTRACE_O_TRACEEXEC } else { 0 };
        self.request(
            libc::PTRACE_SEIZE,
            (forks | exec | libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESYSGOOD) as usize,
        )
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT, 0)
    }

    pub fn resume(self, how: Resume) -> io::Result<()> {
        match how {
            Resume::Run(signal) => self.request(libc::PTRACE_CONT, signal as usize),
            Resume::RunToSyscall(signal) => self.request(libc::PTRACE_SYSCALL, signal as usize),
            Resume::Listen => self.request(libc::PTRACE_LISTEN, 0),
            Resume::Detach(signal) => self.request(libc::PTRACE_DETACH, signal as usize),
        }
    }

    /// Returns the new thread at a fork event. At an exec event, returns the ID that the thread had before.
    pub fn other_thread(self) -> Option<Self> {
        let mut id: libc::c_ulong = 0;
        // SAFETY: this request writes one unsigned long, which `id` is.
        check(unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, self.0.as_raw_pid(), 0usize, &raw mut id) })
            .ok()?;
        Pid::from_raw(id as i32).map(Self)
    }

    pub fn registers(self) -> io::Result<Registers> {
        // SAFETY: the registers are plain integers, for which zeros are valid.
        let mut registers = Registers(unsafe { std::mem::zeroed() });
        self.transfer_register_set(libc::PTRACE_GETREGSET, libc::NT_PRSTATUS, &mut registers.0)
            .map(|()| registers)
    }

    pub fn set_registers(self, mut registers: Registers) -> io::Result<()> {
        self.transfer_register_set(libc::PTRACE_SETREGSET, libc::NT_PRSTATUS, &mut registers.0)
    }

    /// Changes which system call the tracee makes. It must be stopped at the call's entry.
    pub fn set_call_number(self, number: u32) -> io::Result<()> {
        #[cfg(target_arch = "x86_64")]
        {
            let mut registers = self.registers()?;
            registers.0.orig_rax = number.into();
            self.set_registers(registers)
        }
        #[cfg(target_arch = "aarch64")]
        {
            const NT_ARM_SYSTEM_CALL: i32 = 0x404;
            self.transfer_register_set(libc::PTRACE_SETREGSET, NT_ARM_SYSTEM_CALL, &mut { number })
        }
    }

    /// Reads or writes the register set with the number `set`. `all` must have that set's layout.
    fn transfer_register_set<T>(self, request: impl Into<i64>, set: i32, all: &mut T) -> io::Result<()> {
        let mut vector = libc::iovec { iov_len: size_of_val(all), iov_base: std::ptr::from_mut(all).cast() };
        let thread = self.0.as_raw_pid();
        let set = set as usize;
        // SAFETY: `PTRACE_GETREGSET` and `PTRACE_SETREGSET` touch no more than the vector describes, and that
        // is plain integers, for which any bytes are valid.
        check(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), thread, set, &raw mut vector) })
            .map(drop)
    }

    /// Writes one word of the tracee's memory. Unlike other ways to write there, this can make its stack
    /// grow.
    pub fn poke(self, address: u64, word: u64) -> io::Result<()> {
        // SAFETY: the address is the other process's, and the word is passed by value.
        check(unsafe {
            libc::syscall(libc::SYS_ptrace, libc::PTRACE_POKEDATA, self.0.as_raw_pid(), address, word)
        })
        .map(drop)
    }

    /// Lets `rewrite` choose another result for the system call that a signal interrupted. The tracee must be
    /// in a signal-delivery-stop.
    #[cfg(target_arch = "x86_64")]
    pub fn rewrite_result(self, rewrite: impl FnOnce(&InterruptedCall) -> Option<i64>) -> io::Result<()> {
        let mut registers = self.registers()?;
        let Ok(number) = u32::try_from(registers.call_number()) else { return Ok(()) };
        let arguments = registers.arguments().map(|word| *word);
        let result = registers.0.rax.cast_signed();
        let Some(result) = rewrite(&InterruptedCall { number, arguments, result }) else { return Ok(()) };
        registers.0.rax = result.cast_unsigned();
        self.set_registers(registers)
    }

    /// Always fails: on other architectures, the kernel decides whether to restart the call before a tracer
    /// hears of the signal.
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
