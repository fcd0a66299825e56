//! Tells the user and the audit log what the limits did, and pauses the sandbox.
//!
//! The limits themselves are enforced by the kernel, by init, or by the watch thread of `aee_quota`.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use aee_audit::{Action, Audit, Decision};
use aee_confine::Channel;
use aee_output::{Notices, stop_waiting_for_readers};
use aee_plan::Resource;
use aee_quota::{Notice, OwnProcesses, PauseGuard, ProcessRlimit, Quotas, TraceePauser, Watch};
use rustix::process::Pid;

use crate::spawn::Init;

/// Why a sandbox could not be paused.
#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error(transparent)]
    Watch(#[from] std::io::Error),
    #[error(
        "not every process could be stopped; pausing takes ptrace, which this host forbids or a debugger inside is using"
    )]
    Incomplete,
}

/// Follows the limits and the pauses of one running sandbox.
pub struct LimitMonitor<'a> {
    /// The thread that measures the sandbox. It exists only if a limit or a pause has needed it.
    watch: Option<Watch>,
    audit: &'a Audit,
    notices: Notices,
    /// The process limit, if RLIMIT_NPROC may enforce it. It is taken once that limit has been reported.
    process_rlimit: Option<ProcessRlimit>,
    /// The number of processes and threads that the command started, once init has reported it.
    processes_started: Option<u64>,
    /// The notice of the limit that ended the sandbox.
    fatal_notice: Option<Notice>,
    /// This is kept so that a pause can start a watch where no limit needed one.
    own: OwnProcesses,
    /// The pause that is in force, and when it began.
    pause: Option<(PauseGuard, Instant)>,
    launched: Instant,
    /// The total length of the pauses that have ended.
    paused_for: Duration,
}

impl<'a> LimitMonitor<'a> {
    /// Starts watching the limits that need it. Over `pause_requests`, init is asked to stop or resume its
    /// tracees.
    pub fn start(
        quotas: &mut Quotas,
        init: &Init,
        pause_requests: Channel,
        launcher: Arc<OnceLock<Pid>>,
        audit: &'a Audit,
    ) -> std::io::Result<Self> {
        let tracee_pauser: TraceePauser = Arc::new(move |should_stop| {
            pause_requests.send(&should_stop, &[]).and_then(|()| pause_requests.receive::<()>()).is_ok()
        });
        let own = OwnProcesses { init: init.pid, tracee_pauser, launcher };
        Ok(Self {
            watch: quotas.watch(own.clone(), || init.kill_switch())?,
            audit,
            notices: Notices::default(),
            process_rlimit: quotas.by_rlimit(),
            processes_started: None,
            fatal_notice: None,
            own,
            pause: None,
            launched: Instant::now(),
            paused_for: Duration::ZERO,
        })
    }

    /// Returns the descriptor that becomes readable when `pump` has notices to report.
    pub fn interest(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(AsFd::as_fd)
    }

    pub fn pump(&mut self) {
        let Some(watch) = &mut self.watch else { return };
        for notice in watch.take() {
            self.report(notice);
        }
    }

    /// Takes init's count of the processes that the command started. `None` means that the limit allowed no
    /// more, which is reported at once.
    pub fn note_process_count(&mut self, processes_started: Option<u64>) {
        self.processes_started = processes_started;
        if processes_started.is_none()
            && let Some(limit) = self.process_rlimit.take()
        {
            self.report(limit.full);
        }
    }

    /// Runs `sleep`, which suspends the shim. A watched limit holds only while the shim runs, so a sandbox
    /// that has one is paused meanwhile.
    pub fn while_asleep(&self, sleep: impl FnOnce()) {
        let _guard = self.watch.as_ref().filter(|watch| watch.needed && !self.is_paused()).map(Watch::pause);
        sleep();
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    /// Stops every process of the sandbox. If some cannot be stopped, all are left running.
    pub fn pause(&mut self) -> Result<(), PauseError> {
        let guard = self.stop_processes()?;
        self.pause = guard.is_whole.then(|| (guard, Instant::now()));
        if self.is_paused() { Ok(()) } else { Err(PauseError::Incomplete) }
    }

    /// Stops the sandbox's processes, as far as they can be, until the result is dropped. Its clock goes on.
    pub fn hold_still(&mut self) -> Option<PauseGuard> {
        (!self.is_paused()).then(|| self.stop_processes().ok()).flatten()
    }

    fn stop_processes(&mut self) -> std::io::Result<PauseGuard> {
        let watch = self.watch.take().map_or_else(|| Watch::idle(self.own.clone()), Ok)?;
        Ok(self.watch.insert(watch).pause())
    }

    pub fn resume(&mut self) {
        self.paused_for += self.pause.take().map(|(_, since)| since.elapsed()).unwrap_or_default();
    }

    /// Returns the time since the launch, pauses included.
    pub fn age(&self) -> Duration {
        self.launched.elapsed()
    }

    /// Returns how much of `resource` is used, in the limit's own unit, or `None` if nothing measures it.
    pub fn used(&self, resource: Resource) -> Option<u64> {
        let until = self.pause.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        match resource {
            Resource::Time => {
                Some((until - self.launched).saturating_sub(self.paused_for).as_millis() as u64)
            }
            _ => self.watch.as_ref()?.used(resource),
        }
    }

    /// Stops watching, and reports the remaining notices. `failed` says that the command failed, which
    /// RLIMIT_NPROC may explain.
    ///
    /// Returns the notice of the limit that ended the sandbox, if one did, for the caller to print last.
    pub fn finish(&mut self, failed: bool) -> Option<Notice> {
        self.resume();
        if let Some(watch) = self.watch.take() {
            for notice in watch.finish() {
                self.report(notice);
            }
        }
        if let Some(limit) = self.process_rlimit.take()
            && let Some(started) = self.processes_started
            && failed
            && self.fatal_notice.is_none()
            && let Some(warning) = limit.suspicion(started)
        {
            self.notices.say(warning);
        }
        self.fatal_notice.take()
    }

    fn report(&mut self, notice: Notice) {
        self.process_rlimit.take_if(|limit| limit.full.quota == notice.quota);
        if notice.fatal {
            stop_waiting_for_readers();
        }
        let request = notice.quota.statement();
        let rule = Some(&notice.origin);
        self.audit.restraint(&Decision { action: Action::Denied, request, rule, message: &notice.text });
        if notice.fatal {
            self.fatal_notice = Some(notice);
        } else {
            self.notices.say(notice.text);
        }
    }
}
