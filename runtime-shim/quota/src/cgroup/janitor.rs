//! A process that removes this run's cgroups, and with them its eBPF programs, if the supervisor is killed.

use std::io::{self, PipeWriter, Read};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, setsid, waitpid};

/// Dropping it ends the process, with nothing done.
pub struct Janitor {
    process: Pid,
    /// Init inherits it, so it closes when both have ended.
    _lifeline: PipeWriter,
}

impl Janitor {
    pub fn start(clear_up: impl FnOnce()) -> io::Result<Self> {
        let (mut reader, writer) = io::pipe()?;
        let mut lifeline = Some(writer);
        let process = aee_sys::fork(|| {
            lifeline = None;
            // A signal to the whole job must not reach it.
            let _ = setsid();
            let _ = reader.read_to_end(&mut Vec::new());
            clear_up();
            0
        })?;
        Ok(Self { process, _lifeline: lifeline.ok_or(io::ErrorKind::BrokenPipe)? })
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = kill_process(self.process, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.process), WaitOptions::empty()));
    }
}
