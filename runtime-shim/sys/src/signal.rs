//! Blocks signals and reads them from a signalfd, so that no handler has to do any work.
//!
//! The only handler is the empty one that [`ThreadInterrupter`] installs for SIGURG.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::process::Signal;

use crate::check;

/// A non-blocking signalfd.
pub struct Signals(OwnedFd);

/// A signal that was read from [`Signals`].
pub struct Received {
    pub signal: Signal,
    /// The kernel sent the signal for the terminal, which means it for a whole process group.
    pub from_terminal: bool,
}

impl Signals {
    /// Blocks exactly `signals` in this thread and in those that it starts later.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let set = block_only(signals)?;
        // If we inherited SIG_IGN for SIGCHLD, the kernel would reap our children unseen.
        default_action(Signal::CHILD);
        // SAFETY: `set` is initialised, and is only read.
        let fd =
            check(unsafe { libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) })?;
        // SAFETY: the call has just returned this descriptor, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    /// Returns the next pending signal, without waiting.
    pub fn next(&self) -> Option<Received> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut info).ok()?;
        // These are the fields `ssi_signo` and `ssi_code`.
        let [a, b, c, d, _, _, _, _, e, f, g, h, ..] = info;
        let signal = Signal::from_named_raw(i32::from_ne_bytes([a, b, c, d]))?;
        Some(Received { signal, from_terminal: i32::from_ne_bytes([e, f, g, h]) == libc::SI_KERNEL })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Returns whether one of these blocked signals has arrived, and has not been read yet.
pub fn is_pending(signals: &[Signal]) -> bool {
    let Ok(mut pending) = signal_set(&[]) else { return false };
    // SAFETY: `pending` is initialised and ours alone.
    unsafe { libc::sigpending(&raw mut pending) };
    // SAFETY: `pending` is initialised, and is only read.
    signals.iter().any(|signal| unsafe { libc::sigismember(&raw const pending, signal.as_raw()) } == 1)
}

/// Undoes what the shim and Rust's runtime did to signals, for a program about to start.
pub fn restore_signals() -> io::Result<()> {
    default_action(Signal::PIPE);
    block_only(&[]).map(drop)
}

/// Blocks every signal that can be blocked.
pub fn block_all_signals() {
    let Ok(mut all) = signal_set(&[]) else { return };
    // SAFETY: `all` is initialised and ours alone.
    unsafe { libc::sigfillset(&raw mut all) };
    // SAFETY: `all` is only read, and the old mask may be null.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const all, std::ptr::null_mut()) };
}

/// Says whether the kernel reaps this process's children by itself, so that none can be waited for.
pub fn reap_children_unseen(is_on: bool) {
    // SAFETY: neither action runs any of our code.
    unsafe { libc::signal(libc::SIGCHLD, if is_on { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Gives the signals that a shell ignores for a job in the background, and that `nohup` does, their default
/// action again.
pub fn stop_ignoring_signals() {
    for signal in [Signal::HUP, Signal::INT, Signal::QUIT] {
        default_action(signal);
    }
}

/// Runs `work` with every signal blocked, so that no thread that it starts can take one from us.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let Ok((mut all, mut before)) = signal_set(&[]).map(|empty| (empty, empty)) else { return work() };
    // SAFETY: `all` is initialised and ours alone.
    unsafe { libc::sigfillset(&raw mut all) };
    // SAFETY: both sets are initialised, and only `before` is written.
    unsafe { libc::sigprocmask(libc::SIG_BLOCK, &raw const all, &raw mut before) };
    let result = work();
    // SAFETY: `before` is only read, and the old mask may be null.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut()) };
    result
}

/// Interrupts one of our own threads, so that the system call in which it waits fails with `EINTR`.
#[derive(Clone, Copy)]
pub struct ThreadInterrupter(i32);

impl ThreadInterrupter {
    const SIGNAL: i32 = libc::SIGURG;

    /// Returns an interrupter for the calling thread.
    pub fn new() -> io::Result<Self> {
        extern "C" fn do_nothing(_: i32) {}
        // SAFETY: zeros are a valid action, with no flag and an empty mask.
        let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
        action.sa_sigaction = do_nothing as *const () as usize;
        // SAFETY: the handler does nothing, and `action` is only read.
        check(unsafe { libc::sigaction(Self::SIGNAL, &raw const action, std::ptr::null_mut()) })?;
        Ok(Self(rustix::thread::gettid().as_raw_pid()))
    }

    pub fn interrupt(self) {
        // SAFETY: the call takes no pointer, and reaches only a thread of this process.
        unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), self.0, Self::SIGNAL) };
    }
}

fn default_action(signal: Signal) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
}

fn signal_set(signals: &[Signal]) -> io::Result<libc::sigset_t> {
    // SAFETY: on Linux a set of zeros is the empty set.
    let mut set: libc::sigset_t = unsafe { std::mem::zeroed() };
    for signal in signals {
        // SAFETY: `set` is initialised and ours alone.
        check(unsafe { libc::sigaddset(&raw mut set, signal.as_raw()) })?;
    }
    Ok(set)
}

fn block_only(signals: &[Signal]) -> io::Result<libc::sigset_t> {
    let set = signal_set(signals)?;
    // SAFETY: `set` is only read, and the old mask may be null.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const set, std::ptr::null_mut()) })?;
    Ok(set)
}

/// Unblocks a pending signal for a moment, so that it takes its course. For SIGTSTP, this returns when the
/// process runs again. The kernel discards SIGTSTP in an orphaned process group, which no shell could resume.
pub fn yield_to(signal: Signal) {
    let Ok(set) = signal_set(&[signal]) else { return };
    for how in [libc::SIG_UNBLOCK, libc::SIG_BLOCK] {
        // SAFETY: `set` is only read, and the old mask may be null.
        unsafe { libc::sigprocmask(how, &raw const set, std::ptr::null_mut()) };
    }
}
