//! The sandbox's first process: it starts the command, runs the broker, reaps children, and ends everything.
//!
//! In namespaces init is PID 1. Once the command is forked, init gives up every capability but CAP_NET_ADMIN,
//! with which it marks the gateway's sockets. It takes orders from the supervisor alone, and ends the sandbox
//! when that channel closes.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use aee_sys::Signals;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    DumpableBehavior, Gid, Pid, Signal, Uid, WaitStatus, kill_process, kill_process_group,
    set_dumpable_behavior,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::command::{self, CommandReport};
use crate::grants::Rulesets;
use crate::program::NOT_STARTED_STATUS;
use crate::removal::remove_tree;
use crate::setup::set_up;
use crate::signal_scope::SignalScope;
use crate::{Broker, Channel, ChildEvent, Context, Ending, Failure, Order, Report, Sandbox, limits, network};

const EVENTS_AT_ONCE: usize = 1024;
/// How long the command has between SIGTERM and SIGKILL at the time limit.
const TERM_GRACE: Duration = Duration::from_secs(1);
/// The signals that init blocks and reads from a descriptor. SIGTTOU is blocked so that the command can take
/// the terminal from the background. Those after it would end or stop an init that is not PID 1, and the
/// sandbox's terminal can send most of them.
const CAUGHT_SIGNALS: [Signal; 8] = [
    Signal::CHILD,
    Signal::TTOU,
    Signal::TTIN,
    Signal::TSTP,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
];

/// Init's ends of the channels in [`crate::SandboxHandle`].
#[derive(Clone, Copy)]
pub struct Channels<'a> {
    pub control: &'a Channel,
    pub sockets: &'a Channel,
    pub holds: &'a Channel,
}

/// Runs init from set-up to clean-up. Returns its exit status, which is 1 if it could not report the ending.
pub fn run(
    sandbox: &Sandbox,
    ids: (Uid, Gid),
    channels: Channels<'_>,
    launches: Option<Channel>,
    broker: &mut dyn Broker,
) -> u8 {
    let mut signal_scope = SignalScope::of_caller();
    let control = channels.control;
    let started = set_up(sandbox, ids, &mut signal_scope, control)
        .and_then(|built| Init::start(sandbox, built, signal_scope, (control, launches), broker));
    let ending = match started {
        Ok(mut init) => init.serve(channels).unwrap_or_else(Ending::Aborted),
        Err(failure) => Ending::SetupFailed(failure),
    };
    channels.holds.hang_up();
    signal_scope.kill_and_reap(|process, status| broker.note_reaped(process, status));
    broker.finish();
    let sent = control.send(&Report::Ended(ending), &[]);
    if let Some(landlock_only) = &sandbox.landlock_only {
        // The supervisor hangs up when it has looked into the private directories.
        while control.receive::<Order>().is_ok() {}
        for scratch in &landlock_only.scratch {
            remove_tree(scratch);
        }
    }
    sent.is_err().into()
}

struct Init<'a> {
    sandbox: &'a Sandbox,
    signal_scope: SignalScope,
    control: &'a Channel,
    broker: &'a mut dyn Broker,
    signals: Signals,
    command: Pid,
    /// How many tasks are not the command's: init's threads, the broker's included, and the launcher.
    own_tasks: u64,
    /// The channel from the command's process, until `execve` or that process's end closes it.
    progress: Option<Channel>,
    not_started: Option<Ending>,
    deadline: Option<Instant>,
    /// What was left of the time limit when its clock was stopped.
    time_left: Option<Duration>,
    timed_out: bool,
}

impl<'a> Init<'a> {
    fn start(
        sandbox: &'a Sandbox,
        (grants, procfs): (Rulesets<'_>, Option<OwnedFd>),
        signal_scope: SignalScope,
        (control, launches): (&'a Channel, Option<Channel>),
        broker: &'a mut dyn Broker,
    ) -> Result<Self, Failure> {
        let signals = Signals::catch(&CAUGHT_SIGNALS).step("wait for children")?;
        let (progress, commands_end) = Channel::pair().step("create the command's channel")?;
        let (Order::Start, _) = control.receive().step("hear from the supervisor")? else {
            return Err(rustix::io::Errno::PROTO).step("hear from the supervisor");
        };
        // The broker reads the command's memory from its first call on. Nothing else runs inside yet.
        set_dumpable_behavior(DumpableBehavior::Dumpable).step("show the command's memory")?;
        let workers = if sandbox.filters.notifying.is_some() { broker.lasting_threads() } else { 0 };
        let own_tasks = 1 + workers + u64::from(sandbox.has_launcher);
        let command = aee_sys::fork(|| {
            let _ = commands_end.send(
                &CommandReport::NotStarted(command::start(
                    sandbox,
                    grants,
                    (&commands_end, launches.as_ref()),
                    own_tasks,
                )),
                &[],
            );
            // The filter may forbid that message, so the exit status also says that the command did not
            // start.
            NOT_STARTED_STATUS
        });
        let command = command.step("start the command's process")?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide init's memory")?;
        broker.adopt(command, procfs).step("start the broker")?;
        let kept =
            if sandbox.landlock_only.is_none() { CapabilitySet::NET_ADMIN } else { CapabilitySet::empty() };
        set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
        )
        .step("drop capabilities")?;
        // This tells the command's process to go on. If it has failed already, it has reported why.
        let _ = progress.send(&(), &[]);
        let deadline = sandbox.limits.time.and_then(|limit| Instant::now().checked_add(limit));

        Ok(Self {
            sandbox,
            signal_scope,
            control,
            broker,
            signals,
            command,
            own_tasks,
            progress: Some(progress),
            not_started: None,
            deadline,
            time_left: None,
            timed_out: false,
        })
    }

    fn serve(&mut self, Channels { sockets, holds, .. }: Channels<'_>) -> Result<Ending, Failure> {
        let mut sockets = Some(sockets);
        let mut holds = Some(holds);
        loop {
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                if std::mem::replace(&mut self.timed_out, true) {
                    return Ok(Ending::TimedOut);
                }
                self.signal_scope.signal(Signal::TERM);
                self.deadline = Some(Instant::now() + TERM_GRACE);
                continue;
            }
            let (calls, broker_timeout) = self.broker.interest();
            let [control, progress, socket, hold] =
                [Some(self.control), self.progress.as_ref(), sockets, holds].map(|one| one.map(AsFd::as_fd));
            let watched = [Some(self.signals.as_fd()), control, progress, socket, hold, calls];
            let mut polled: Vec<_> =
                watched.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            let timeout =
                left.into_iter().chain(broker_timeout).min().and_then(|left| Timespec::try_from(left).ok());
            rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).step("wait for events")?;
            let mut events = polled.iter().map(|fd| !fd.revents().is_empty());
            let [child, order, progress, socket, hold, calls] =
                watched.map(|fd| fd.is_some() && events.next() == Some(true));
            if progress {
                self.receive_command_report()?;
            }
            self.broker.pump(calls).step("start the broker's threads")?;
            if child && let Some(ending) = self.reap()? {
                return Ok(ending);
            }
            if order {
                let (order, descriptors) = self.control.receive().step("hear from the supervisor")?;
                self.obey(order, descriptors);
            }
            if socket {
                sockets = sockets.filter(|channel| network::serve_socket(channel).is_ok());
            }
            if hold {
                holds = holds.filter(|channel| self.serve_hold(channel).is_ok());
            }
        }
    }

    /// Answers one request on [`crate::SandboxHandle::holds`].
    fn serve_hold(&mut self, channel: &Channel) -> std::io::Result<()> {
        let (is_held, _) = channel.receive()?;
        self.broker.hold_still(is_held);
        channel.send(&(), &[])
    }

    fn receive_command_report(&mut self) -> Result<(), Failure> {
        match self.progress.as_ref().map(Channel::receive) {
            Some(Ok((CommandReport::Listening, mut descriptors))) => {
                let listener =
                    descriptors.pop().ok_or(rustix::io::Errno::MFILE).step("receive the seccomp listener")?;
                if self.sandbox.landlock_only.is_some() {
                    self.control
                        .send(&Report::Listener, &[listener.as_fd()])
                        .step("report to the supervisor")?;
                }
                // Under a process limit the broker starts its threads at once. Later, the command's own
                // processes may have used up the limit.
                self.broker
                    .listen(listener, self.sandbox.limits.processes.is_some())
                    .step("start the broker")?;
            }
            Some(Ok((CommandReport::NotStarted(ending), _))) => self.not_started = Some(ending),
            Some(Err(_)) | None => self.progress = None,
        }
        Ok(())
    }

    /// Takes pending child events. Returns the ending if the command has ended.
    fn reap(&mut self) -> Result<Option<Ending>, Failure> {
        while self.signals.next().is_some() {}
        // The count is bounded, so that a stream of dying children cannot keep init from its deadline.
        for _ in 0..EVENTS_AT_ONCE {
            match self.broker.next_change() {
                None => return Ok(None),
                Some(ChildEvent::Ended(pid, status)) if pid == self.command => {
                    return self.ending(status).map(Some);
                }
                Some(ChildEvent::Stopped(pid)) if pid == self.command => self.report(&Report::Stopped)?,
                Some(_) => {}
            }
        }
        kill_process(rustix::process::getpid(), Signal::CHILD).step("wait for children")?;
        Ok(None)
    }

    fn ending(&mut self, status: WaitStatus) -> Result<Ending, Failure> {
        // Init's main thread stands in for the command in this count.
        let threads = self.own_tasks - 1;
        if let Some(Ok(next)) =
            self.sandbox.limits.processes.map(|most| limits::probe_process_limit(most.max(2) + threads))
        {
            let started = |next: Pid| {
                u64::from(next.as_raw_pid().abs_diff(self.command.as_raw_pid())).saturating_sub(threads)
            };
            self.report(&Report::Counted(next.map(started)))?;
        }
        while self.progress.as_ref().is_some_and(Channel::is_readable) {
            self.receive_command_report()?;
        }
        Ok(if self.timed_out { Ending::TimedOut } else { self.not_started.take().unwrap_or(status.into()) })
    }

    fn obey(&mut self, order: Order, mut descriptors: Vec<OwnedFd>) {
        match order {
            Order::Signal { number, whole_group } => {
                let send = if whole_group { kill_process_group } else { kill_process };
                // The command may not have its group yet, or may have left it.
                if let Some(signal) = Signal::from_named_raw(number) {
                    let _ = send(self.command, signal).or_else(|_| kill_process(self.command, signal));
                }
            }
            Order::Suspend => self.signal_scope.signal(Signal::STOP),
            Order::Continue => self.signal_scope.signal(Signal::CONT),
            Order::Clock(false) => {
                self.time_left = self.deadline.take().map(|end| end.saturating_duration_since(Instant::now()))
            }
            Order::Clock(true) => {
                self.deadline = self.time_left.take().and_then(|left| Instant::now().checked_add(left))
            }
            Order::ReplaceRules => {
                if let Some(stream) = descriptors.pop() {
                    self.broker.replace_rules(stream);
                }
            }
            Order::ReportAgain => self.broker.report_again(),
            Order::Kill => self.signal_scope.signal(Signal::KILL),
            Order::Start => {}
        }
    }

    fn report(&self, report: &Report) -> Result<(), Failure> {
        self.control.send(report, &[]).step("report to the supervisor")
    }
}
