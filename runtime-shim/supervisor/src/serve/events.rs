//! Waits until some part of the session needs attention.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use aee_confine::{Context, Failure};
use aee_control::ControlServer;
use aee_terminal::Relay;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Session;

/// Says which parts need attention.
pub struct Ready {
    /// Init has sent a report.
    pub report: bool,
    pub signal: bool,
    pub limits: bool,
    pub control_socket: bool,
    /// The first packet has come for a gateway that is not running yet.
    pub network: bool,
    pub terminal: bool,
    /// The broker has asked its first question.
    pub question: bool,
    /// The launcher has said that it runs, or has failed to.
    pub launcher: bool,
    /// The process that owns the sandbox has ended.
    pub owner: bool,
    /// A model turn waits for its snapshot.
    pub turn: bool,
    /// An access to a source waits for its label.
    pub label: bool,
}

/// The descriptors of one `poll` call, in a group for each part.
#[derive(Default)]
struct PollSet<'a>(Vec<PollFd<'a>>);

impl<'a> PollSet<'a> {
    fn add(&mut self, group: impl IntoIterator<Item = PollFd<'a>>) -> Range<usize> {
        let start = self.0.len();
        self.0.extend(group);
        start..self.0.len()
    }

    fn add_readable(&mut self, group: impl IntoIterator<Item = BorrowedFd<'a>>) -> Range<usize> {
        self.add(group.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)))
    }

    fn is_ready(&self, group: Range<usize>) -> bool {
        self.0.get(group).is_some_and(|group| group.iter().any(|fd| !fd.revents().is_empty()))
    }
}

impl Session<'_> {
    pub(super) fn wait(&self) -> Result<Ready, Failure> {
        let (terminal, tick) = self.job.relay.as_ref().map_or((None, None), Relay::interest);
        let mut polled = PollSet::default();
        let report = polled.add_readable([self.control.as_fd()]);
        let signal = polled.add_readable([self.job.signals.as_fd()]);
        let limits = polled.add_readable(self.limits.interest());
        let control_socket =
            polled.add_readable(self.control_server.iter().flat_map(ControlServer::descriptors));
        let network = polled.add_readable(self.network.idle_sockets());
        let terminal = polled.add(terminal);
        let question = polled.add_readable(self.broker.idle_questions());
        let launcher = polled.add_readable(self.commands.awaited_launcher());
        let owner = polled.add_readable(self.lifetime.owner());
        let turn = polled.add_readable(self.turns.as_ref().map(AsFd::as_fd));
        let label = polled.add_readable(self.waiting_gains().map(AsFd::as_fd));
        let wait = tick.into_iter().chain(self.lifetime.time_left(self.commands.idle_time())).min();
        let timeout = wait.and_then(|tick| Timespec::try_from(tick).ok());
        rustix::io::retry_on_intr(|| poll(&mut polled.0, timeout.as_ref())).step("wait for events")?;
        Ok(Ready {
            report: polled.is_ready(report),
            signal: polled.is_ready(signal),
            limits: polled.is_ready(limits),
            control_socket: polled.is_ready(control_socket),
            network: polled.is_ready(network),
            terminal: polled.is_ready(terminal),
            question: polled.is_ready(question),
            launcher: polled.is_ready(launcher),
            owner: polled.is_ready(owner),
            turn: polled.is_ready(turn),
            label: polled.is_ready(label),
        })
    }
}
