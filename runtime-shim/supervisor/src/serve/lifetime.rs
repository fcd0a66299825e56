//! Ends a started sandbox that nobody needs any more: its owner has gone, or no command has run for long.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use aee_audit::ControlActivity;
use aee_confine::{Context, Failure, Order};
use rustix::process::{PidfdFlags, pidfd_open};

use super::Session;
use crate::options::Stay;

/// What a sandbox's life depends on. One with a command of its own has neither.
#[derive(Default)]
pub struct Lifetime {
    /// A pidfd, which becomes readable when the owner ends.
    owner: Option<OwnedFd>,
    idle_timeout: Option<Duration>,
    /// A sandbox with no command has been told to end, which is how such a one ends well.
    pub is_over: bool,
}

impl Lifetime {
    pub fn new(stay: Option<&Stay>) -> Result<Self, Failure> {
        let Some(&Stay { owner, idle_timeout, .. }) = stay else { return Ok(Self::default()) };
        let follow = |owner| {
            pidfd_open(owner, PidfdFlags::empty()).step(format_args!("follow the owner, process {owner}"))
        };
        Ok(Self { owner: owner.map(follow).transpose()?, idle_timeout, is_over: false })
    }

    pub fn owner(&self) -> Option<BorrowedFd<'_>> {
        self.owner.as_ref().map(AsFd::as_fd)
    }

    /// Returns the soonest that the idle timeout can pass, when no command has run for `idle_time`.
    pub fn time_left(&self, idle_time: Duration) -> Option<Duration> {
        self.idle_timeout.map(|timeout| timeout.saturating_sub(idle_time))
    }
}

impl Session<'_> {
    pub(super) fn end_if_abandoned(&mut self, has_owner_ended: bool) {
        let message = match self.lifetime.time_left(self.commands.idle_time()) {
            _ if has_owner_ended => "ended, since its owner has gone",
            Some(Duration::ZERO) => "ended, since no command has run for as long as its idle timeout",
            _ => return,
        };
        self.record(ControlActivity::Kill, "kill".to_owned(), message);
        self.dismiss();
    }

    /// Ends every process, because the sandbox is no longer wanted.
    pub(super) fn dismiss(&mut self) {
        self.lifetime = Lifetime { is_over: self.run.options.stay.is_some(), ..Lifetime::default() };
        self.order(&Order::Kill);
    }
}
