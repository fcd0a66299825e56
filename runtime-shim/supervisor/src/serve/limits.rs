//! Tells the user and the audit log what the limits did, and pauses the sandbox.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aee_audit::{Action, Audit, Decision};
use aee_confine::Channel;
use aee_output::{Notices, stop_waiting_for_readers};
use aee_plan::Resource;
use aee_quota::{Notice, PauseGuard, ProcessRlimit, Quotas, TraceePauser, Watch};
use rustix::process::Pid;

use crate::spawn::Init;

#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error(transparent)]
    Watch(#[from] std::io::Error),
    #[error(
        "not every process could be stopped; pausing takes ptrace, which this host forbids or a debugger inside is using"
    )]
    Incomplete,
}

pub struct LimitMonitor<'a> {
    watch: Option<Watch>,
    audit: &'a Audit,
    notices: Notices,
    /// Until that limit has been named.
    process_rlimit: Option<ProcessRlimit>,
    processes_started: Option<u64>,
    fatal_notice: Option<Notice>,
    init: (Pid, TraceePauser),
    /// With when it began.
    pause: Option<(PauseGuard, Instant)>,
    launched: Instant,
    paused_for: Duration,
}

impl<'a> LimitMonitor<'a> {
    pub fn start(
        quotas: &mut Quotas,
        init: &Init,
        pause_requests: Channel,
        audit: &'a Audit,
    ) -> std::io::Result<Self> {
        let tracee_pauser: TraceePauser = Arc::new(move |should_stop| {
            pause_requests.send(&should_stop, &[]).and_then(|()| pause_requests.receive::<()>()).is_ok()
        });
        Ok(Self {
            watch: quotas.watch((init.pid, Arc::clone(&tracee_pauser)), || init.kill_switch())?,
            audit,
            notices: Notices::default(),
            process_rlimit: quotas.by_rlimit(),
            processes_started: None,
            fatal_notice: None,
            init: (init.pid, tracee_pauser),
            pause: None,
            launched: Instant::now(),
            paused_for: Duration::ZERO,
        })
    }

    pub fn interest(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(AsFd::as_fd)
    }

    pub fn pump(&mut self) {
        self.watch.as_mut().map(Watch::take).into_iter().flatten().for_each(|notice| self.report(notice));
    }

    /// Init's count when the command ended. `None` if no more could start.
    pub fn note_process_count(&mut self, processes_started: Option<u64>) {
        self.processes_started = processes_started;
        self.process_rlimit
            .take_if(|_| processes_started.is_none())
            .into_iter()
            .for_each(|limit| self.report(limit.full));
    }

    /// A watched limit holds only while we run, so the sandbox is kept still during `sleep`.
    pub fn while_asleep(&self, sleep: impl FnOnce()) {
        let _guard = self.watch.as_ref().filter(|watch| watch.needed && !self.is_paused()).map(Watch::pause);
        sleep();
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    pub fn pause(&mut self) -> Result<(), PauseError> {
        let watch =
            self.watch.take().map_or_else(|| Watch::idle(self.init.0, Arc::clone(&self.init.1)), Ok)?;
        self.pause =
            Some((self.watch.insert(watch).pause(), Instant::now())).filter(|(guard, _)| guard.is_whole);
        if self.is_paused() { Ok(()) } else { Err(PauseError::Incomplete) }
    }

    pub fn resume(&mut self) {
        self.paused_for += self.pause.take().map(|(_, since)| since.elapsed()).unwrap_or_default();
    }

    pub fn age(&self) -> Duration {
        self.launched.elapsed()
    }

    /// In the limit's own unit.
    pub fn used(&self, resource: Resource) -> Option<u64> {
        let until = self.pause.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        match resource {
            Resource::Time => {
                Some((until - self.launched).saturating_sub(self.paused_for).as_millis() as u64)
            }
            _ => self.watch.as_ref()?.used(resource),
        }
    }

    /// Returns what ended the sandbox, if a limit did. That is left for the caller to say last.
    pub fn finish(&mut self, failed: bool) -> Option<Notice> {
        self.resume();
        self.watch.take().map(Watch::finish).into_iter().flatten().for_each(|notice| self.report(notice));
        let unseen = self
            .process_rlimit
            .take()
            .zip(self.processes_started)
            .filter(|_| failed && self.fatal_notice.is_none());
        unseen
            .and_then(|(limit, processes_started)| limit.suspicion(processes_started))
            .into_iter()
            .for_each(|text| self.notices.say(text));
        self.fatal_notice.take()
    }

    fn report(&mut self, notice: Notice) {
        self.process_rlimit.take_if(|limit| limit.full.quota == notice.quota);
        if notice.fatal {
            stop_waiting_for_readers();
        }
        let (request, rule) = (notice.quota.statement(), Some(&notice.origin));
        self.audit.restraint(&Decision { action: Action::Denied, request, rule, message: &notice.text });
        if notice.fatal {
            self.fatal_notice = Some(notice);
        } else {
            self.notices.say(notice.text);
        }
    }
}
