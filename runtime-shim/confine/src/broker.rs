//! The interface through which init drives the broker that runs inside it.
//!
//! The broker itself is in `aee-broker`, so that this crate holds no policy logic.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::process::{Pid, WaitStatus};

/// Answers the sandbox's seccomp notifications. Init calls these methods from its event loop.
pub trait Broker {
    /// Returns how many threads the broker keeps running. They count toward RLIMIT_NPROC.
    fn lasting_threads(&self) -> u64;

    /// Takes charge of the command's process, before the command runs. In namespaces, `procfs` is the
    /// sandbox's own /proc.
    fn adopt(&mut self, command: Pid, procfs: Option<OwnedFd>) -> io::Result<()>;

    /// Takes the seccomp listener. The broker starts its threads at once if `starts_now`, and otherwise at
    /// the first notification.
    fn listen(&mut self, listener: OwnedFd, starts_now: bool) -> io::Result<()>;

    /// Returns the descriptor that init should poll, and the longest that it may wait before it calls `pump`.
    fn interest(&self) -> (Option<BorrowedFd<'_>>, Option<Duration>);

    /// Does the broker's pending work. `is_ready` says whether the descriptor from `interest` was ready.
    fn pump(&mut self, is_ready: bool) -> io::Result<()>;

    /// Returns the next event of one of init's children, or `None` if there is none. The broker calls `wait`
    /// in init's place, since it may be tracing them.
    fn next_change(&mut self) -> Option<ChildEvent>;

    /// Stops the broker's tracees if `is_held`, and otherwise resumes them.
    fn hold_still(&mut self, is_held: bool);

    /// Reads new file rules from `stream`, and answers there once they are in force.
    fn replace_rules(&mut self, stream: OwnedFd);

    /// Forgets which denials and changes have been reported, so that each is reported again when it next happens.
    fn report_again(&mut self);

    /// Hears what `wait` reported about a process while init was emptying the sandbox.
    fn note_reaped(&mut self, process: Pid, status: WaitStatus);

    /// Cleans up, once no process of the sandbox is left.
    fn finish(&mut self);
}

/// What `wait` reported about one of init's children or tracees.
pub enum ChildEvent {
    /// The broker has dealt with the event, so init has nothing to do.
    Nothing,
    Stopped(Pid),
    Ended(Pid, WaitStatus),
}
