//! Tells the user and the audit log what the limits did.

use std::os::fd::{AsFd, BorrowedFd};

use aee_quota::{ByRlimit, Notice, Quotas, Watch};
use rustix::process::Pid;

use crate::audit::{Action, Audit, Decision};
use crate::notice::Notices;

pub struct Limits<'a> {
    watch: Option<Watch>,
    audit: &'a Audit,
    notices: Notices,
    /// Until that limit has been named.
    by_rlimit: Option<ByRlimit>,
    started: Option<u64>,
    fatal: Option<Notice>,
}

impl<'a> Limits<'a> {
    pub fn start(quotas: &mut Quotas, init: Pid, audit: &'a Audit) -> std::io::Result<Self> {
        Ok(Self {
            watch: quotas.watch(init)?,
            audit,
            notices: Notices::default(),
            by_rlimit: quotas.by_rlimit(),
            started: None,
            fatal: None,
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
        match &self.watch {
            Some(watch) => watch.while_asleep(sleep),
            None => sleep(),
        }
    }

    /// Returns what ended the sandbox, if a limit did. That is left for the caller to say last.
    pub fn finish(&mut self, failed: bool) -> Option<Notice> {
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
        let (request, rule) = (notice.quota.statement(), Some(&notice.origin));
        self.audit.restraint(&Decision { action: Action::Denied, request, rule, message: &notice.text });
        if notice.fatal {
            self.fatal = Some(notice);
        } else {
            self.notices.say(notice.text);
        }
    }
}
