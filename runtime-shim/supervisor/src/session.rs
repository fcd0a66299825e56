//! One run: start the command, serve it, and clear up after it.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use aee_confine::{Channel, Context, Ending, Failure, Handle, Order, Report};
use aee_gateway::Gateway;
use aee_plan::Plan;
use aee_sys::{Received, Signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, getpid, kill_current_process_group, kill_process};
use rustix::termios::SpecialCodeIndex;

use crate::audit::Audit;
use crate::ending::{self, Outcome};
use crate::launch::{self, Init, Prepared};
use crate::limits::Limits;
use crate::network::{Endpoints, KernelLog, Recorder};
use crate::notice::say;
use crate::terminal::{self, Relay};
use crate::watcher::Watcher;
use crate::{Error, Options, SETUP_FAILED, holding, mcp, program};

const ABORT: u8 = Signal::ABORT.as_raw() as u8;
const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const CAUGHT: [Signal; 12] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
    Signal::CONT,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
];

pub fn run(options: &Options) -> Result<u8, Error> {
    let workspace = launch::workspace(options.workspace.as_deref())?;
    let (audit, server) = (Arc::new(open_audit(options, &workspace)?), options.server.as_deref());
    let Prepared { sandbox, mut host, mut endpoints, events, mut quotas, guard, view, notices } =
        launch::prepare(options, workspace, terminal::describe().filter(|_| server.is_none()))?;
    notices.iter().chain(&mcp::notice(&options.plan.network, server)).for_each(say);
    if let Some((status, message)) = program::filter_forbids_exec(&sandbox.filter) {
        say(message);
        return Ok(status);
    }

    let signals = Signals::catch(&CAUGHT).step("catch signals")?;
    let handle = aee_confine::spawn(&sandbox)?;
    let (init, pid) = (Init(handle.init), handle.init.as_raw_pid());
    // Init is building the root meanwhile.
    let watcher = Watcher::new(guard, &sandbox.steps, &view, &audit);
    let mut ends = launch::await_ready(&handle, &mut host, &mut endpoints, &mut quotas)?;
    let (shortfall, stops) = holding::shortfall(&host.holdings(&options.plan), options.best_effort);
    shortfall.iter().for_each(say);
    if stops {
        return Err(Error::Refused(
            "not starting; to go on without a rule, mark it `optional`, or pass --best-effort".to_owned(),
        ));
    }
    if !audit.launch(pid) {
        return Err(Error::Refused("not starting".to_owned()));
    }
    let relay = sandbox.terminal.as_ref().and_then(|terminal| Some(Relay::start(ends.pop()?, terminal)));
    let relay = relay.transpose().step("relay the terminal")?;
    let limits = Limits::start(&mut quotas, handle.init, &audit).step("watch the limits")?;
    let recorder =
        Arc::new(Recorder::new(Arc::clone(&audit), &options.plan.network, options.probe.is_some()));
    let server =
        server.map(|name| mcp::Server::start(name, ends, &options.plan.network, &view.places, &recorder));
    let server = server.transpose().step("relay the server's messages")?;
    let kernel_log =
        events.map(|events| KernelLog::start(events, options.plan.network.clone(), Arc::clone(&recorder)));
    let kernel_log = kernel_log.transpose().step("read the eBPF programs' reports")?;
    let Handle { control, sockets, .. } = handle;
    control.send(&Order::Start, &[]).step("start the command")?;
    // Not before: reading the mount table contends with init's mounting.
    quotas.cgroups.sweep();

    let (plan, waiting) = (&options.plan, Some((endpoints, (init.0, sockets))));
    let mut session = Session {
        plan,
        control,
        signals,
        watcher,
        relay,
        waiting,
        gateway: None,
        interrupted: false,
        asked_to_end: false,
        limits,
        kernel_log,
        recorder,
    };
    let ending = session.serve().unwrap_or_else(Ending::Aborted);
    let ctrl_c = session.interrupted
        || session.relay.as_mut().is_some_and(|relay| relay.swallowed(SpecialCodeIndex::VINTR));
    let fatal = session.limits.finish(matches!(ending, Ending::Exited(1..) | Ending::Signalled(ABORT)));
    // Init empties the sandbox before it reports an ending, so its own exit can overlap with our last work.
    let init = (!matches!(ending, Ending::Aborted(_))).then_some(init);
    let (was_stopped, signals) =
        (session.asked_to_end || !matches!(ending, Ending::Exited(_)), session.finish(init));
    if let Some(server) = server {
        server.finish(|| {
            was_stopped || signals.next().is_some_and(|received| ENDING.contains(&received.signal))
        });
    }

    let Outcome { status, message, limit } = match ending::explain(ending, fatal, plan, &sandbox, &view) {
        Ok(outcome) => outcome,
        Err(failure) => {
            audit.exit(SETUP_FAILED, None);
            return Err(failure.into());
        }
    };
    message.iter().for_each(say);
    audit.exit(status, limit.as_ref().map(|(quota, origin)| (*quota, origin)));
    drop((view, quotas));
    // A shell stops its loop or script only if it got the Ctrl-C too, and its child died of it. It reports 130 all the same.
    if ctrl_c && i32::from(status) == 128 + Signal::INT.as_raw() && terminal::is_foreground_job() {
        let _ = kill_current_process_group(Signal::INT);
        aee_sys::yield_to(Signal::INT);
    }
    Ok(status)
}

fn open_audit(options: &Options, workspace: &Path) -> Result<Audit, Error> {
    let path = options.audit.as_deref();
    let refused = |reason: &dyn std::fmt::Display| {
        Error::Refused(format!("cannot open the audit log {}: {reason}", path.unwrap_or(workspace).display()))
    };
    let links =
        path.and_then(|path| std::path::absolute(path).ok()).map(|path| aee_layout::resolve(&path).links);
    if links.iter().flatten().any(|link| link.at.starts_with(workspace)) {
        return Err(refused(&"its path has a link that a sandbox could have planted; name the real file"));
    }
    Audit::open(path, &options.command).map_err(|error| refused(&error))
}

struct Session<'a> {
    plan: &'a Plan,
    control: Channel,
    signals: Signals,
    watcher: Watcher<'a>,
    relay: Option<Relay>,
    /// The gateway's sockets, until it is started.
    waiting: Option<(Endpoints, (Pid, Channel))>,
    gateway: Option<Gateway>,
    /// The caller's terminal sent us Ctrl-C.
    interrupted: bool,
    asked_to_end: bool,
    limits: Limits<'a>,
    kernel_log: Option<KernelLog>,
    recorder: Arc<Recorder>,
}

/// What needs attention after a wait.
struct Ready {
    report: bool,
    signal: bool,
    limits: bool,
    terminal: bool,
    network: bool,
}

impl Session<'_> {
    fn serve(&mut self) -> Result<Ending, Failure> {
        loop {
            let ready = self.wait(true)?;
            if let Some(order) = self.watcher.pump() {
                self.order(&order);
            }
            if ready.limits {
                self.limits.pump();
            }
            if ready.network {
                self.start_gateway()?;
            }
            if let Some(relay) = &mut self.relay {
                relay.pump(ready.terminal);
            }
            while ready.signal
                && let Some(received) = self.signals.next()
            {
                self.signal(&received);
            }
            if ready.report {
                match self.control.receive().step("hear from the sandbox's init")?.0 {
                    Report::Ended(ending) => return Ok(ending),
                    Report::Counted(started) => self.limits.counted(started),
                    Report::Restored(index) => self.watcher.restored(index),
                    // With no terminal, a stop is not the user's doing, and must not put the watcher to sleep.
                    Report::Stopped if self.relay.as_ref().is_some_and(Relay::has_input) => self.suspend(),
                    _ => {}
                }
            }
        }
    }

    fn wait(&self, block: bool) -> Result<Ready, Failure> {
        let (terminal, terminal_tick) = self.relay.as_ref().map_or((None, None), Relay::interest);
        let (files, files_tick) = self.watcher.interest();
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut polled = vec![readable(self.control.as_fd()), readable(self.signals.as_fd())];
        polled.extend(self.limits.interest().map(readable));
        let limits = 2..polled.len();
        polled.extend(self.waiting.iter().flat_map(|(endpoints, _)| endpoints.descriptors()).map(readable));
        let (network, terminal_at) =
            (limits.end..polled.len(), polled.len()..polled.len() + usize::from(terminal.is_some()));
        polled.extend(terminal.into_iter().chain(files.map(readable)));
        let timeout =
            [terminal_tick, files_tick, (!block).then(Default::default)].into_iter().flatten().min();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).step("wait for events")?;
        let any = |range| {
            polled.get(range).is_some_and(|fds: &[PollFd<'_>]| fds.iter().any(|fd| !fd.revents().is_empty()))
        };
        Ok(Ready {
            report: any(0..1),
            signal: any(1..2),
            limits: any(limits),
            terminal: any(terminal_at),
            network: any(network),
        })
    }

    fn start_gateway(&mut self) -> Result<(), Failure> {
        if let Some((endpoints, sockets)) = self.waiting.take() {
            self.gateway = Some(
                endpoints.start(self.plan, sockets, Arc::clone(&self.recorder)).step("start the gateway")?,
            );
        }
        Ok(())
    }

    fn signal(&mut self, &Received { signal, from_terminal }: &Received) {
        self.interrupted |= from_terminal && signal == Signal::INT;
        self.asked_to_end |= ENDING.contains(&signal);
        match (signal, &self.relay) {
            (Signal::WINCH, Some(relay)) => relay.resize(),
            (Signal::TSTP, _) => self.suspend(),
            (Signal::TTIN | Signal::TTOU, _) => {}
            _ => self.order(&Order::Signal {
                number: signal.as_raw(),
                whole_group: from_terminal || signal == Signal::CONT,
            }),
        }
    }

    /// Stops the sandbox and ourselves, and returns when the caller's shell resumes us.
    fn suspend(&mut self) {
        self.order(&Order::Suspend);
        let mut typed = false;
        if let Some(relay) = &mut self.relay {
            relay.settle();
            relay.release();
            typed = relay.swallowed(SpecialCodeIndex::VSUSP);
        }
        self.limits.while_asleep(|| {
            // Ctrl-Z is meant for the whole job. The sandbox by itself may stop nothing outside but us.
            let _ = if typed {
                kill_current_process_group(Signal::TSTP)
            } else {
                kill_process(getpid(), Signal::TSTP)
            };
            aee_sys::yield_to(Signal::TSTP);
        });
        if let Some(relay) = &mut self.relay {
            relay.pump(false);
        }
        self.order(&Order::Continue);
    }

    /// If init is gone, its last report is waiting and says why.
    fn order(&self, order: &Order) {
        let _ = self.control.send(order, &[]);
    }

    /// Call when nothing inside is left running.
    fn finish(mut self, init: Option<Init>) -> Signals {
        self.watcher.last_look();
        if self.wait(false).is_ok_and(|ready| ready.network) {
            self.start_gateway().unwrap_or_else(|failure| say(failure.to_string()));
        }
        self.kernel_log.take().into_iter().for_each(KernelLog::finish);
        self.gateway.take().into_iter().for_each(Gateway::finish);
        // Before the watcher is dropped: closing inotify waits long if the kernel is still freeing its watches.
        drop(init);
        self.relay.take().into_iter().for_each(Relay::finish);
        self.signals
    }
}
