//! Owns the sandbox's first process, and through it all the others.

use aee_confine::{Channel, Order};
use aee_quota::KillSwitch;
use rustix::process::{
    PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, pidfd_send_signal, waitpid,
};

use super::orphans::Orphans;

/// Ends the sandbox when dropped, and waits until every process in it is gone.
pub struct Init {
    pub pid: rustix::process::Pid,
    /// In `landlock_only` mode, this is the channel for orders. Without a PID namespace the other processes
    /// would outlive an init that is killed, so init is told to end them.
    pub(super) control: Option<Channel>,
    /// This ends those processes if something else has killed init.
    pub(super) orphans: Option<Orphans>,
}

impl Init {
    /// Returns a function that ends every process of the sandbox, for another thread to call.
    pub fn kill_switch(&self) -> std::io::Result<KillSwitch> {
        if let Some(control) = &self.control {
            let control = control.try_clone()?;
            return Ok(Box::new(move || drop(control.send(&Order::Kill, &[]))));
        }
        let init = pidfd_open(self.pid, PidfdFlags::empty())?;
        Ok(Box::new(move || _ = pidfd_send_signal(&init, Signal::KILL)))
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if let Some(control) = &self.control {
            control.hang_up();
        }
        let _ = kill_process(self.pid, if self.control.is_some() { Signal::CONT } else { Signal::KILL });
        let ended = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
        let has_cleared_up = matches!(ended, Ok(Some((_, status))) if status.exited());
        if !has_cleared_up && let Some(orphans) = &self.orphans {
            orphans.end();
        }
    }
}
