//! Tells the user and the audit log what the limits did.

use std::os::fd::{AsFd, BorrowedFd};

use aee_quota::{Notice, Quotas, Watch};
use rustix::process::Pid;

use crate::audit::{Action, Audit, Decision};
use crate::notice::Notices;

pub struct Limits<'a> {
    watch: Option<Watch>,
    audit: &'a Audit,
    notices: Notices,
    if_full: Option<Notice>,
    fatal: Option<Notice>,
}

impl<'a> Limits<'a> {
    pub fn start(quotas: &mut Quotas, init: Pid, audit: &'a Audit) -> std::io::Result<Self> {
        Ok(Self {
            watch: quotas.watch(init)?,
            audit,
            notices: Notices::default(),
            if_full: quotas.ended_full(),
            fatal: None,
        })
    }

    pub fn interest(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(AsFd::as_fd)
    }

    pub fn pump(&mut self) {
        self.watch.as_mut().map(Watch::take).into_iter().flatten().for_each(|notice| self.tell(notice));
    }

    pub fn ended_full(&mut self) {
        self.if_full.take().into_iter().for_each(|notice| self.tell(notice));
    }

    /// A watched limit holds only while we run, so the sandbox is kept still during `sleep`.
    pub fn while_asleep(&self, sleep: impl FnOnce()) {
        match &self.watch {
            Some(watch) => watch.while_asleep(sleep),
            None => sleep(),
        }
    }

    /// Returns what ended the sandbox, if a limit did. That is left for the caller to say last.
    pub fn finish(&mut self) -> Option<Notice> {
        self.watch.take().map(Watch::finish).into_iter().flatten().for_each(|notice| self.tell(notice));
        self.fatal.take()
    }

    fn tell(&mut self, notice: Notice) {
        self.if_full.take_if(|full| full.text == notice.text);
        let (request, rule) = (notice.quota.statement(), Some(&notice.origin));
        self.audit.restraint(&Decision { action: Action::Denied, request, rule, message: &notice.text });
        if notice.fatal {
            self.fatal = Some(notice);
        } else {
            self.notices.say(notice.text);
        }
    }
}
