//! The sandbox's first process: sets it up, starts the command, reaps, and ends everything.
//!
//! In namespaces init is PID 1, and keeps its capabilities there to mask again what the host
//! replaces. The command has none, and Landlock confines it, so it can neither trace init nor
//! read its descriptors. Init takes orders from the supervisor alone, and ends the sandbox when
//! that channel closes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use aee_plan::Access;
use aee_sys::Signals;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::process::{
    DumpableBehavior, Gid, Pid, Signal, Uid, WaitOptions, kill_process, kill_process_group,
    set_dumpable_behavior, setsid, umask, wait,
};

use crate::family::Family;
use crate::flat::remove_tree;
use crate::grants::Grants;
use crate::mounts::{self, Root};
use crate::{
    Channel, Context, Ending, Failure, Network, Order, Part, Report, Sandbox, command, failure, limits,
    network,
};

/// How long the command has between SIGTERM and SIGKILL at the time limit.
const GRACE: Duration = Duration::from_secs(1);
/// SIGTTOU is blocked so that the command can take the terminal from the background. The rest
/// would end or stop an init that is no PID 1, and the sandbox's terminal can send most of them.
const CAUGHT: [Signal; 8] = [
    Signal::CHILD,
    Signal::TTOU,
    Signal::TTIN,
    Signal::TSTP,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
];

pub fn run(
    sandbox: &Sandbox,
    ids: (Uid, Gid),
    control: &Channel,
    sockets: &Channel,
    orphaned: impl FnOnce(),
) -> u8 {
    let mut family = Family::of_caller();
    let started = set_up(sandbox, ids, &mut family, control)
        .and_then(|(root, grants)| Init::start(sandbox, root, grants, family, control));
    let (ending, init) = match started {
        Ok(mut init) => (init.serve(sockets).unwrap_or_else(Ending::Aborted), Some(init)),
        Err(failure) => (Ending::SetupFailed(failure), None),
    };
    // The last look at the files must find nothing still running.
    family.end();
    let sent = control.send(&Report::Ended(ending), &[]);
    let mut orders = std::iter::from_fn(|| control.receive().ok());
    let abandoned =
        init.filter(|init| !init.dismissed && !orders.any(|(order, _)| matches!(order, Order::Dismiss)));
    // The supervisor has looked into the private directories by now, or is gone.
    if let Some(flat) = &sandbox.flat {
        remove_tree(&flat.scratch);
    }
    if abandoned.is_some_and(|init| init.root.iter().all(|root| root.leave().is_ok())) {
        orphaned();
    }
    sent.is_err().into()
}

fn report(control: &Channel, report: Report, descriptors: &[OwnedFd]) -> Result<(), Failure> {
    control
        .send(&report, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        .step("report to the supervisor")
}

fn set_up(
    sandbox: &Sandbox,
    ids: (Uid, Gid),
    family: &mut Family,
    control: &Channel,
) -> Result<(Option<Root>, Grants), Failure> {
    setsid().step("leave the caller's terminal")?;
    let on_host = sandbox.flat.is_some() || matches!(sandbox.network, Network::Host);
    let mut grants = Grants::new(sandbox.landlock_abi, on_host).step("create the Landlock ruleset")?;
    let mut root = match &sandbox.flat {
        None => Some(enter_namespaces(sandbox, ids, &mut grants, control)?),
        Some(flat) => {
            *family = Family::adopt(sandbox.landlock_abi)?;
            flat.grant(&mut grants).map(|()| None)?
        }
    };
    let open_terminal = |terminal: &crate::Terminal| match &mut root {
        Some(root) => terminal.install(&root.terminals.take().map_or_else(mounts::terminals, Ok)?),
        None => {
            let master = terminal.install(&std::fs::File::open("/dev")?.into())?;
            terminal
                .stream()
                .map_or(Ok(()), |own| grants.add(own, Access::READ | Access::WRITE))
                .map(|()| master)
        }
    };
    let master = sandbox.terminal.as_ref().map(open_terminal).transpose().step("create a terminal")?;
    let pipes = sandbox.piped.then(pipe_streams).transpose().step("create the pipes")?;
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        // A memory file takes no rule and needs none. Any other failure only leaves the stream closed to reopening.
        let _ = grants.allow_reopening(stream);
    }
    // So that `killall -9 aee-shim` leaves init to end the sandbox's processes.
    rustix::thread::set_name(c"aee-init").step("name init")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide init's memory")?;
    report(control, Report::Ready, pipes.as_ref().map_or(master.as_slice(), |pipes| pipes))?;
    Ok((root, grants))
}

fn enter_namespaces(
    sandbox: &Sandbox,
    (uid, gid): (Uid, Gid),
    grants: &mut Grants,
    control: &Channel,
) -> Result<Root, Failure> {
    std::fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw())))
        .and_then(|()| std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw())))
        .step(failure::NAMESPACES)?;
    let report = |message, descriptors: &[OwnedFd]| report(control, message, descriptors);

    let build_network = || {
        let Network::Own(host_loopback) = &sandbox.network else { return Ok(()) };
        let ipv6 =
            aee_sys::leave_network().and_then(|()| network::raise_loopback()).step(failure::NAMESPACES)?;
        match network::open_gateway(host_loopback, ipv6) {
            Ok(sockets) => {
                let (kinds, descriptors): (_, Vec<_>) = sockets.into_iter().unzip();
                report(Report::Gateway(kinds), &descriptors)
            }
            Err(failure) => report(Report::Lacking(Part::Gateway, failure), &[]),
        }
    };
    if sandbox.limits.processes.is_some() && limits::try_child(0).step("try the process limit")?.is_none() {
        report(Report::ProcessLimitBinds, &[])?;
    }
    // Opened here, it lists the sandbox's segments wherever it is read.
    let segments = sandbox
        .limits
        .private_bytes
        .map(|_| std::fs::File::open("/proc/sysvipc/shm").ok().map(OwnedFd::from));
    let callers_mask = umask(Mode::empty());
    // The root and the network share nothing. The thread is gone before the command is forked.
    let mut root = std::thread::scope(|scope| {
        let mounts = std::thread::Builder::new().spawn_scoped(scope, || Root::build(sandbox, grants));
        let (mounts, network) = (mounts.step("start a thread")?, build_network());
        network.and(mounts.join().unwrap_or_else(|_| Err(rustix::io::Errno::FAULT).step("build the root")))
    })?;
    if let Some(segments) = segments {
        let private = root.scratch.try_clone().step("keep the tmpfs open")?;
        report(Report::Stores, &[private].into_iter().chain(segments).collect::<Vec<_>>())?;
    }
    root.enter()?;
    umask(callers_mask);
    for (index, directory) in sandbox.reported.iter().enumerate() {
        if let Ok(opened) = std::fs::File::open(directory) {
            report(Report::Private(index), &[opened.into()])?;
        }
    }
    if let Some(failure) = root.no_processes.take() {
        report(Report::Lacking(Part::Processes, failure), &[])?;
    }
    Ok(root)
}

/// Replaces init's standard streams, which the command inherits. Returns their other ends.
fn pipe_streams() -> io::Result<[OwnedFd; 3]> {
    let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
    rustix::stdio::dup2_stdin(input.0)?;
    rustix::stdio::dup2_stdout(output.1)?;
    rustix::stdio::dup2_stderr(errors.1)?;
    Ok([input.1.into(), output.0.into(), errors.0.into()])
}

struct Init<'a> {
    sandbox: &'a Sandbox,
    root: Option<Root>,
    family: Family,
    control: &'a Channel,
    children: Signals,
    command: Pid,
    /// Holds the reason, if the command's process did not get as far as the command.
    not_started: Channel,
    deadline: Option<Instant>,
    /// What was left of the time limit when its clock was stopped.
    time_left: Option<Duration>,
    timed_out: bool,
    dismissed: bool,
}

impl<'a> Init<'a> {
    fn start(
        sandbox: &'a Sandbox,
        root: Option<Root>,
        grants: Grants,
        family: Family,
        control: &'a Channel,
    ) -> Result<Self, Failure> {
        let children = Signals::catch(&CAUGHT).step("wait for children")?;
        let (not_started, reason) = Channel::pair().step("create the command's channel")?;
        let (Order::Start, _) = control.receive().step("hear from the supervisor")? else {
            return Err(rustix::io::Errno::PROTO).step("hear from the supervisor");
        };
        let command = aee_sys::fork(|| {
            let _ = reason.send(&command::start(sandbox, grants, control), &[]);
            // The filter may forbid that message, so the status says it too.
            126
        });
        let command = command.step("start the command's process")?;
        let deadline = sandbox.limits.time.and_then(|limit| Instant::now().checked_add(limit));
        Ok(Self {
            sandbox,
            root,
            family,
            control,
            children,
            command,
            not_started,
            deadline,
            time_left: None,
            timed_out: false,
            dismissed: false,
        })
    }

    fn serve(&mut self, sockets: &Channel) -> Result<Ending, Failure> {
        let mut sockets = Some(sockets);
        loop {
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                if std::mem::replace(&mut self.timed_out, true) {
                    return Ok(Ending::TimedOut);
                }
                self.family.signal(Signal::TERM);
                self.deadline = Some(Instant::now() + GRACE);
                continue;
            }
            let watched = [Some(self.children.as_fd()), Some(self.control.as_fd()), sockets.map(AsFd::as_fd)];
            let mut polled: Vec<_> =
                watched.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).step("wait for events")?;
            let [child, order, socket] =
                [0, 1, 2].map(|index| polled.get(index).is_some_and(|fd| !fd.revents().is_empty()));
            if child && let Some(ending) = self.reap()? {
                return Ok(ending);
            }
            if order {
                self.obey(self.control.receive().step("hear from the supervisor")?.0)?;
            }
            if socket {
                sockets = sockets.filter(|channel| network::serve_socket(channel).is_ok());
            }
        }
    }

    fn reap(&mut self) -> Result<Option<Ending>, Failure> {
        while self.children.next().is_some() {}
        // Bounded, so that a stream of dying children cannot keep init from its deadline.
        for _ in 0..1024 {
            let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) else {
                return Ok(None);
            };
            if pid != self.command {
                continue;
            }
            if !status.stopped() {
                let signalled = status.terminating_signal().map(|number| Ending::Signalled(number as u8));
                let own = signalled.unwrap_or(Ending::Exited(status.exit_status().unwrap_or(0) as u8));
                // Init stands in for the command in this count.
                if let Some(Ok(next)) =
                    self.sandbox.limits.processes.map(|most| limits::try_child(most.max(2)))
                {
                    self.report(&Report::Counted(
                        next.map(|next| next.as_raw_pid().abs_diff(pid.as_raw_pid()).into()),
                    ))?;
                }
                let reason = self.not_started.receive().map(|(ending, _)| ending);
                return Ok(Some(if self.timed_out { Ending::TimedOut } else { reason.unwrap_or(own) }));
            }
            self.report(&Report::Stopped)?;
        }
        kill_process(rustix::process::getpid(), Signal::CHILD).step("wait for children")?;
        Ok(None)
    }

    fn obey(&mut self, order: Order) -> Result<(), Failure> {
        match order {
            Order::Signal { number, whole_group } => {
                let send = if whole_group { kill_process_group } else { kill_process };
                // The command may not have its group yet, or may have left it.
                let _ = Signal::from_named_raw(number)
                    .map(|signal| send(self.command, signal).or_else(|_| kill_process(self.command, signal)));
            }
            Order::Suspend => self.family.signal(Signal::STOP),
            Order::Continue => self.family.signal(Signal::CONT),
            Order::Restore { steps, replaced_directory } => {
                let restored =
                    self.root.as_mut().map(|root| root.restore(self.sandbox, steps, replaced_directory));
                for index in restored.transpose()?.unwrap_or_default() {
                    self.report(&Report::Restored(index))?;
                }
            }
            Order::Clock(false) => {
                self.time_left = self.deadline.take().map(|end| end.saturating_duration_since(Instant::now()))
            }
            Order::Clock(true) => {
                self.deadline = self.time_left.take().and_then(|left| Instant::now().checked_add(left))
            }
            Order::Kill => self.family.signal(Signal::KILL),
            Order::Dismiss => self.dismissed = true,
            Order::Start => {}
        }
        Ok(())
    }

    fn report(&self, report: &Report) -> Result<(), Failure> {
        self.control.send(report, &[]).step("report to the supervisor")
    }
}
