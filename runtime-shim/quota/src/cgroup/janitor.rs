//! A process that removes this run's cgroups, and with them its eBPF programs, if the supervisor is killed.

use std::io::{self, PipeWriter, Read};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, setsid, waitpid};

/// The janitor's process. Dropping this value kills it before it has removed anything.
pub struct Janitor {
    process: Pid,
    /// The janitor waits for this pipe to close. Init inherits it, so it closes when both the supervisor and
    /// init have ended.
    _lifeline: PipeWriter,
}

impl Janitor {
    /// Forks the janitor. Returns once it has left the caller's session, so that a signal to the whole job
    /// cannot reach it.
    pub fn start(clear_up: impl FnOnce()) -> io::Result<Self> {
        let (mut ended, lifeline) = io::pipe()?;
        let (mut left, leaving) = io::pipe()?;
        let mut writers = Some((lifeline, leaving));
        let process = aee_sys::fork(|| {
            let _ = setsid();
            writers = None;
            let _ = ended.read_to_end(&mut Vec::new());
            clear_up();
            0
        })?;
        let (_lifeline, leaving) = writers.ok_or(io::ErrorKind::BrokenPipe)?;
        let janitor = Self { process, _lifeline };
        drop(leaving);
        left.read_to_end(&mut Vec::new()).map(|_| janitor)
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = kill_process(self.process, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.process), WaitOptions::empty()));
    }
}
