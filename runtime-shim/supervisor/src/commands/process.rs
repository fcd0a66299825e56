//! Starts one command through the launcher, and signals or ends what it has started.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use aee_confine::{Channel, Ending, Failure, LaunchReport};
use aee_quota::ProcessTree;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::NewCommand;
use super::client::Client;

/// A command has as long as its timeout to start, within these bounds.
const MIN_START_TIME: Duration = Duration::from_secs(2);
const MAX_START_TIME: Duration = Duration::from_secs(60);
/// A process that SIGKILL has not ended after this long is stuck in the kernel, and will end when it wakes.
const KILL_TIME: Duration = Duration::from_secs(5);
const KILL_ROUND_PAUSE: Duration = Duration::from_millis(1);

/// Why a command's process did not get as far as its task.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the sandbox has ended, or a process inside has killed its aee-launcher")]
    NoLauncher,
    #[error(
        "the command did not start in time; a process inside may have stopped the sandbox's aee-launcher"
    )]
    Stalled,
    #[error("the client has gone")]
    NoClient,
    #[error(transparent)]
    Inside(#[from] Failure),
    #[error("cannot start the command: {0}")]
    Outside(#[from] io::Error),
}

/// A command's process, with its keeper.
pub struct CommandProcess {
    reports: Channel,
    leader: Pid,
    /// The keeper's descendants, if /proc shows them.
    descendants: Option<ProcessTree>,
    /// Why the task failed, if the process has said so.
    failure: Option<Ending>,
    /// This is set once nothing more will be heard.
    pub end: Option<End>,
}

/// How a command's process came to its end.
pub enum End {
    Reported(Ending),
    /// The keeper was killed, as it is when the sandbox ends.
    Unreported,
}

impl CommandProcess {
    /// Returns the process once it is about to do its task, with its terminal's master side if it has one.
    pub fn start(
        launcher: Option<&Channel>,
        NewCommand { launch, timeout, .. }: &NewCommand,
        streams: [OwnedFd; 3],
        client: &Client,
    ) -> Result<(Self, Option<OwnedFd>), StartError> {
        let reports = launch.send(launcher.ok_or(StartError::NoLauncher)?, &streams).map_err(|error| {
            let is_closed =
                matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
            if is_closed { StartError::NoLauncher } else { error.into() }
        })?;
        drop(streams);
        let patience = timeout.unwrap_or(MAX_START_TIME).clamp(MIN_START_TIME, MAX_START_TIME);
        let patience = Timespec::try_from(patience).ok();
        let (mut keeper, mut leader, mut master, mut failure) = (None, None, None, None);
        loop {
            if let Some((keeper, leader)) = keeper.zip(leader) {
                let descendants = aee_quota::shows_own_processes().then(|| ProcessTree::new(keeper));
                return Ok((Self { reports, leader, descendants, failure, end: None }, master));
            }
            let mut polled = vec![PollFd::new(&reports, PollFlags::IN)];
            polled.extend(client.interest(false));
            if retry_on_intr(|| poll(&mut polled, patience.as_ref())).map_err(io::Error::from)? == 0 {
                return Err(StartError::Stalled);
            } else if polled.first().is_some_and(|reports| reports.revents().is_empty()) {
                return Err(StartError::NoClient);
            }
            match reports.receive_with_sender().or(Err(StartError::NoLauncher))? {
                (LaunchReport::Keeping, _, sender) => keeper = sender,
                (LaunchReport::Starting, mut descriptors, sender) => {
                    (leader, master) = (sender, descriptors.pop())
                }
                (LaunchReport::Failed(Ending::SetupFailed(failure)), ..)
                | (LaunchReport::Ended(Ending::SetupFailed(failure)), ..) => return Err(failure.into()),
                (LaunchReport::Failed(ending), ..) => failure = Some(ending),
                (LaunchReport::Ended(_), ..) => return Err(io::Error::other("its process was killed").into()),
            }
        }
    }

    /// Returns the descriptor that is readable when `pump` has something to take.
    pub fn interest(&self) -> Option<BorrowedFd<'_>> {
        self.end.is_none().then(|| self.reports.as_fd())
    }

    pub fn pump(&mut self) {
        match self.reports.receive() {
            Ok((LaunchReport::Failed(ending), _)) => self.failure = Some(ending),
            Ok((LaunchReport::Ended(ending), _)) => {
                self.end = Some(End::Reported(self.failure.take().unwrap_or(ending)));
            }
            Ok(_) | Err(_) => {
                self.signal_group(Signal::KILL);
                self.descendants = None;
                self.end = Some(End::Unreported);
            }
        }
    }

    pub fn signal_group(&self, signal: Signal) {
        // Once the leader has been reaped, its ID may be another's.
        if self.end.is_none() {
            let _ = kill_process_group(self.leader, signal);
        }
    }

    /// Signals all that the command has started.
    pub fn signal_all(&mut self, signal: Signal) {
        match &mut self.descendants {
            Some(tree) => {
                for process in tree.living() {
                    let _ = kill_process(process, signal);
                }
            }
            None => self.signal_group(signal),
        }
    }

    /// Returns whether anything that the command started still runs.
    pub fn is_anything_left(&mut self) -> bool {
        self.descendants.as_mut().map_or(self.end.is_none(), |tree| !tree.living().is_empty())
    }

    /// Kills all that the command has started, again and again, since a process may fork meanwhile.
    pub fn kill_all(&mut self) {
        let began = Instant::now();
        self.signal_group(Signal::KILL);
        while self.descendants.is_some() && self.is_anything_left() && began.elapsed() < KILL_TIME {
            self.signal_all(Signal::KILL);
            std::thread::sleep(KILL_ROUND_PAUSE);
        }
    }
}
