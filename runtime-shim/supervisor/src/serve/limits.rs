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

pub struct Limits<'a> {
    watch: Option<Watch>,
    audit: &'a Audit,
    notices: Notices,
    /// Until that limit has been named.
    by_rlimit: Option<ProcessRlimit>,
    started: Option<u64>,
    fatal: Option<Notice>,
    init: (Pid, TraceePauser),
    /// With when it began.
    pause: Option<(PauseGuard, Instant)>,
    launched: Instant,
    paused_for: Duration,
}

impl<'a> Limits<'a> {
    pub fn start(
        quotas: &mut Quotas,
        init: &Init,
        holds: Channel,
        audit: &'a Audit,
    ) -> std::io::Result<Self> {
        let brake: TraceePauser =
            Arc::new(move |is_held| holds.send(&is_held, &[]).and_then(|()| holds.receive::<()>()).is_ok());
        Ok(Self {
            watch: quotas.watch((init.pid, Arc::clone(&brake)), || init.kill_switch())?,
            audit,
            notices: Notices::default(),
            by_rlimit: quotas.by_rlimit(),
            started: None,
            fatal: None,
            init: (init.pid, brake),
            pause: None,
            launched: Instant::now(),
            paused_for: Duration::ZERO,
        })
    }

    pub fn interest(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(AsFd::as_fd)
    }

    pub fn pump(&mut self) {
        self.watch.as_mut().map(Watch::take).into_iter().flatten().for_each(|notice| self.tell(notice));
    }

    /// Init's count when the command ended. `None` if no more could start.
    pub fn counted(&mut self, started: Option<u64>) {
        self.started = started;
        self.by_rlimit.take_if(|_| started.is_none()).into_iter().for_each(|limit| self.tell(limit.full));
    }

    /// A watched limit holds only while we run, so the sandbox is kept still during `sleep`.
    pub fn while_asleep(&self, sleep: impl FnOnce()) {
        let _still = self.watch.as_ref().filter(|watch| watch.needed && !self.is_paused()).map(Watch::pause);
        sleep();
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    pub fn pause(&mut self) -> Result<(), PauseError> {
        let watch =
            self.watch.take().map_or_else(|| Watch::idle(self.init.0, Arc::clone(&self.init.1)), Ok)?;
        self.pause =
            Some((self.watch.insert(watch).pause(), Instant::now())).filter(|(still, _)| still.is_whole);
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
        self.watch.take().map(Watch::finish).into_iter().flatten().for_each(|notice| self.tell(notice));
        let unseen = self.by_rlimit.take().zip(self.started).filter(|_| failed && self.fatal.is_none());
        unseen
            .and_then(|(limit, started)| limit.suspicion(started))
            .into_iter()
            .for_each(|text| self.notices.say(text));
        self.fatal.take()
    }

    fn tell(&mut self, notice: Notice) {
        self.by_rlimit.take_if(|limit| limit.full.quota == notice.quota);
        if notice.fatal {
            stop_waiting_for_readers();
        }
        let (request, rule) = (notice.quota.statement(), Some(&notice.origin));
        self.audit.restraint(&Decision { action: Action::Denied, request, rule, message: &notice.text });
        if notice.fatal {
            self.fatal = Some(notice);
        } else {
            self.notices.say(notice.text);
        }
    }
}
