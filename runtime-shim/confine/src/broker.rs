//! What init needs of the broker that runs in it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::process::{Pid, WaitStatus};

pub trait Broker {
    /// How many threads it keeps, which count toward RLIMIT_NPROC.
    fn lasting_threads(&self) -> u64;

    /// Called before the command runs. `procfs` is the sandbox's own, in namespaces.
    fn adopt(&mut self, command: Pid, procfs: Option<OwnedFd>) -> io::Result<()>;

    /// Unless `starts_now`, it starts its threads at the first call.
    fn listen(&mut self, listener: OwnedFd, starts_now: bool) -> io::Result<()>;

    /// What to wait on, and for how long at most, before `pump`.
    fn interest(&self) -> (Option<BorrowedFd<'_>>, Option<Duration>);

    fn pump(&mut self, is_ready: bool) -> io::Result<()>;

    /// It waits for init's children, since it may trace them. `None` if nothing has happened.
    fn next_change(&mut self) -> Option<ChildEvent>;

    /// Stops the threads that it traces, or lets them go on.
    fn hold_still(&mut self, is_held: bool);

    /// Called when no process of the sandbox is left.
    fn finish(&mut self);
}

pub enum ChildEvent {
    /// The broker has dealt with it.
    Nothing,
    Stopped(Pid),
    Ended(Pid, WaitStatus),
}
