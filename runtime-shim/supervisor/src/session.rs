//! Serves a running sandbox: waits on all that can need attention, and passes each to its part.

use std::borrow::Cow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aee_broker::{HostBroker, Serving};
use aee_confine::{Channel, Context, Ending, Failure, Order, Report, Sandbox};
use aee_files::View;
use aee_layers::Layered;
use aee_plan::Plan;
use aee_sys::{Received, Signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, getpid, kill_current_process_group, kill_process};
use rustix::termios::SpecialCodeIndex;

use crate::answers::Answers;
use crate::control::{ControlServer, Sources};
use crate::enforcement::Host;
use crate::launch::Init;
use crate::limits::Limits;
use crate::network::{Endpoints, Kernel, Recorder, Running};
use crate::notice::say;
use crate::outlet::stop_waiting_for_readers;
use crate::terminal::Relay;
use crate::trace::Tracer;
use crate::{Options, mcp};

pub const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
pub const CAUGHT: [Signal; 12] = [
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

/// What was settled at the launch.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub options: &'a Options,
    pub sandbox: &'a Sandbox,
    pub view: &'a View,
    pub sources: &'a Sources,
    pub layered: Option<&'a Layered>,
    pub server: Option<&'a mcp::Server>,
    pub init: Pid,
}

pub struct Session<'a> {
    pub facts: Facts<'a>,
    /// The one in force.
    pub plan: Cow<'a, Plan>,
    pub host: Host,
    pub control: Channel,
    pub signals: Signals,
    pub relay: Option<Relay>,
    /// The gateway's sockets, until it is started.
    pub waiting: Option<(Endpoints, Channel)>,
    pub running: Option<Running>,
    /// The caller's terminal sent us Ctrl-C.
    pub interrupted: bool,
    pub limits: Limits<'a>,
    pub kernel: Option<Kernel>,
    pub recorder: Arc<Recorder>,
    pub desk: Option<ControlServer<'a>>,
    /// Until the broker's first question.
    pub unasked: Option<(Answers, Channel, Option<Tracer>)>,
    /// Until the command's listener arrives, where there are no namespaces.
    pub host_broker: Option<HostBroker>,
    pub brokering: Option<Serving>,
}

/// What needs attention after a wait.
struct Ready {
    report: bool,
    signal: bool,
    limits: bool,
    terminal: bool,
    network: bool,
    desk: bool,
    question: bool,
}

impl Session<'_> {
    pub fn serve(&mut self) -> Result<Ending, Failure> {
        loop {
            let ready = self.wait(true)?;
            if ready.limits {
                self.limits.pump();
            }
            if ready.network {
                self.start_gateway()?;
            }
            if ready.desk {
                self.desk
                    .iter()
                    .flat_map(ControlServer::calls)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|call| self.answer(call));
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
                let (report, mut descriptors) =
                    self.control.receive().step("hear from the sandbox's init")?;
                match report {
                    Report::Listener => self.listen(
                        descriptors.pop().ok_or(rustix::io::Errno::MFILE).step("start the broker")?,
                    )?,
                    Report::Ended(ending) => return Ok(ending),
                    Report::Counted(started) => self.limits.counted(started),
                    // With no terminal, a stop is not the user's doing, and must not put the shim to sleep.
                    Report::Stopped if self.relay.as_ref().is_some_and(Relay::has_input) => self.suspend(),
                    _ => {}
                }
            }
            if let Some((answers, questions, tracer)) = self.unasked.take_if(|_| ready.question) {
                answers.start(questions, tracer).step("answer the broker")?;
            }
        }
    }

    fn listen(&mut self, listener: OwnedFd) -> Result<(), Failure> {
        if let Some(broker) = self.host_broker.take() {
            crate::network::raise_descriptor_limit();
            self.brokering = Some(broker.start(listener, self.facts.init).step("start the broker")?);
        }
        Ok(())
    }

    fn wait(&self, block: bool) -> Result<Ready, Failure> {
        let (terminal, terminal_tick) = self.relay.as_ref().map_or((None, None), Relay::interest);
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut polled = vec![readable(self.control.as_fd()), readable(self.signals.as_fd())];
        polled.extend(self.limits.interest().map(readable));
        let limits = 2..polled.len();
        polled.extend(self.desk.iter().flat_map(ControlServer::descriptors).map(readable));
        let desk = limits.end..polled.len();
        polled.extend(self.waiting.iter().flat_map(|(endpoints, _)| endpoints.descriptors()).map(readable));
        let (network, terminal_at) =
            (desk.end..polled.len(), polled.len()..polled.len() + usize::from(terminal.is_some()));
        polled.extend(terminal);
        polled.extend(self.unasked.iter().map(|(_, questions, _)| readable(questions.as_fd())));
        let question = terminal_at.end..polled.len();
        let timeout = [terminal_tick, (!block).then(Default::default)].into_iter().flatten().min();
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
            desk: any(desk),
            question: any(question),
        })
    }

    pub fn start_gateway(&mut self) -> Result<(), Failure> {
        if let Some((endpoints, sockets)) = self.waiting.take() {
            let running = endpoints.start(&self.plan, (self.facts.init, sockets), Arc::clone(&self.recorder));
            self.running = Some(running.step("start the gateway")?);
        }
        Ok(())
    }

    fn signal(&mut self, &Received { signal, from_terminal }: &Received) {
        self.interrupted |= from_terminal && signal == Signal::INT;
        if ENDING.contains(&signal) {
            stop_waiting_for_readers();
            // A paused command could not take it.
            if self.limits.is_paused() {
                self.resume();
            }
        }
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
    pub fn order(&self, order: &Order) {
        let _ = self.control.send(order, &[]);
    }

    /// Call when nothing inside is left running.
    pub fn finish(mut self, init: Option<Init>) {
        self.brokering.take().into_iter().for_each(Serving::finish);
        self.recorder.approvals.close();
        // Without namespaces, init now removes the private directories.
        self.control.hang_up();
        if self.wait(false).is_ok_and(|ready| ready.network) {
            self.start_gateway().unwrap_or_else(|failure| say(failure.to_string()));
        }
        self.kernel.take().into_iter().for_each(Kernel::finish);
        self.running.take().into_iter().for_each(|running| running.gateway.finish());
        drop(init);
        self.relay.take().into_iter().for_each(Relay::finish);
    }
}
