//! Gets work that is meant to overlap onto two CPUs.
//!
//! The scheduler often queues a new thread behind the one that made it, above all in a virtual machine, and a launch is
//! over before it would correct that.

use std::io;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Starts a thread that runs `work` on another CPU than the caller's, if there is one.
pub fn spawn_beside<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    let taken = sched_getcpu();
    let thread = Builder::new().spawn_scoped(scope, move || {
        leave_cpu(taken);
        work()
    });
    std::thread::yield_now();
    thread
}

/// Moves the calling thread off the CPU `taken`. It may then run on the same CPUs as before.
fn leave_cpu(taken: usize) {
    let Some(allowed) = sched_getaffinity(None).ok().filter(|_| sched_getcpu() == taken) else { return };
    let mut others = allowed;
    others.unset(taken);
    if sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}
