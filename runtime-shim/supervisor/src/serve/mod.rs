//! The third step of a run: starts the command, and attends to the sandbox until it ends.
//!
//! One thread waits on everything that can need attention, and passes each event to its part of the
//! `Session`. The gateway and the answers to the broker have threads of their own, which start when they are
//! first needed.

mod activity;
mod additions;
mod answers;
mod approval;
mod broker;
mod command_rules;
mod events;
mod exec;
mod file_rules;
mod job_control;
mod labels;
mod launch;
mod lifetime;
mod limits;
pub mod mcp;
mod networking;
mod orders;
mod reload;
mod snapshots;
mod sources;
mod status;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use aee_audit::Audit;
use aee_confine::{Channel, Context, Ending, Failure, Order, Report, SandboxHandle};
use aee_control::{ControlServer, CpuSampler, Listener};
use aee_files::{View, Views};
use aee_history::{History, LaunchRefs};
use aee_layers::Layered;
use aee_output::{say, stop_waiting_for_readers};
use aee_plan::{Access, Plan, Resource, Service};
use aee_quota::ProcessTree;
use aee_sys::Signals;
use aee_terminal::Relay;
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use self::broker::BrokerLink;
pub use self::job_control::CAUGHT_SIGNALS;
use self::job_control::Job;
use self::labels::SandboxLabels;
use self::lifetime::Lifetime;
use self::limits::LimitMonitor;
use self::networking::Networking;
use self::sources::PolicyFiles;
use crate::commands::{Commands, Surroundings};
use crate::errands::Errands;
use crate::error::Error;
use crate::finish::Ended;
use crate::label_gate::LabelGate;
use crate::network::{Recorder, history_error_notice};
use crate::options::Options;
use crate::prepare::Prepared;
use crate::signing::RunningAgent;
use crate::spawn::{Init, Spawned};
use crate::unkept::Unkept;

/// `ps` shows how many CPUs a sandbox used over this long.
const CPU_SAMPLE_TIME: Duration = Duration::from_millis(250);
const ABORT: u8 = Signal::ABORT.as_raw() as u8;

/// What was settled for a run before its sandbox was prepared.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub options: &'a Options,
    pub name: &'a str,
    /// This is the control socket, if the run has one.
    pub listener: Option<&'a Listener>,
    pub audit: &'a Arc<Audit>,
    pub layered: Option<&'a Layered>,
}

/// A sandbox whose command is running.
pub struct Session<'a> {
    run: Run<'a>,
    prepared: &'a mut Prepared,
    policy: PolicyInForce<'a>,
    /// Orders go to init over this channel, and its reports come back.
    control: Channel,
    job: Job,
    limits: LimitMonitor<'a>,
    network: Networking,
    signing_agent: Option<RunningAgent>,
    broker: BrokerLink,
    control_server: Option<ControlServer<'a>>,
    commands: Commands,
    lifetime: Lifetime,
    /// Under `--snapshot-turns`, the model turns that wait for a snapshot.
    turns: Option<Errands<(), ()>>,
    labels: Option<SandboxLabels>,
    unkept: Unkept,
    init_pid: Pid,
    /// Dropping this ends whatever still runs inside.
    init: Option<Init>,
}

/// The plan that a reload replaces, and the files that the launch read it from.
struct PolicyInForce<'a> {
    plan: Cow<'a, Plan>,
    sources: PolicyFiles,
    /// The statements that `allow` has added for this run.
    added: Vec<String>,
}

impl<'a> Session<'a> {
    /// Readies each part, and then tells init to start the command.
    pub fn start(
        run: Run<'a>,
        prepared: &'a mut Prepared,
        spawned: Spawned,
        signals: Signals,
    ) -> Result<Self, Error> {
        let Spawned { init, handle, broker, mut streams, unkept } = spawned;
        let SandboxHandle { control, sockets, holds, launches, .. } = handle;
        let plan = &run.options.plan;
        if !run.audit.launch(init.pid.as_raw_pid(), &launch::details(run, &prepared.sandbox.steps)) {
            return Err(Error::Refused("not starting".to_owned()));
        }
        let terminal = prepared.sandbox.terminal.as_ref();
        let relay = terminal.and_then(|terminal| Some(Relay::start(streams.pop()?, terminal)));
        let job = Job::new(signals, relay.transpose().step("relay the terminal")?);
        let lifetime = Lifetime::new(run.options.stay.as_ref())?;
        let views = Arc::new(Views::new(Arc::clone(&prepared.view)));
        let steps = Arc::clone(&prepared.sandbox.steps);
        let commands = Commands::new(
            launches,
            Surroundings { views: Arc::clone(&views), steps, audit: Arc::clone(run.audit) },
        );
        let limits =
            LimitMonitor::start(&mut prepared.quotas, &init, holds, commands.launcher_pid(), run.audit)
                .step("watch the limits")?;
        let history = prepared.host.coverage.scope.history.then(|| history(&views));
        let inherited = prepared.labels.at_launch.held.clone();
        let gate = (!prepared.labels.declared.is_empty())
            .then(|| LabelGate::new(prepared.labels.at_launch.settled.clone()));
        let labels = gate.transpose().step("follow the sandbox's labels")?;
        let labels =
            labels.map(|(gate, waiting)| SandboxLabels { gate, waiting: Some(waiting), held: Vec::new() });
        let gate = labels.as_ref().map(|labels| Arc::clone(&labels.gate));
        let recorder =
            Arc::new(Recorder::new(Arc::clone(run.audit), run.options, run.name, history.clone(), gate));
        if plan.network.inspect.iter().any(|rule| rule.service == Service::GitFetch) {
            recorder.launch_refs.get_or_init(|| LaunchRefs::read(self::history(&views)));
        }
        if run.listener.is_none() {
            recorder.approvals.close();
        }
        let turns =
            run.options.snapshots_turns.then(Errands::new).transpose().step("follow the model's turns")?;
        let turns = turns.map(|(turns, announcer)| {
            recorder.turns.get_or_init(|| Arc::new(announcer));
            turns
        });
        let inspection = prepared.gateway_setup.inspection.as_ref();
        let shared = inspection.map(|found| (Arc::clone(&found.secrets), Arc::clone(&found.lockfiles)));
        let signing_agent = prepared.signing_agent.as_mut().map(|agent| agent.start(&recorder));
        let signing_agent = signing_agent.transpose().step("serve the socket for `git sign`")?;
        let network = Networking::start(run.options, prepared, recorder, sockets, streams)?;
        let control_server =
            run.listener.map(|listener| ControlServer::open(listener, cpu_sampler(plan, init.pid)));
        let control_server = control_server.transpose().step("serve the control socket")?;
        let shared = shared.unwrap_or_default();
        let mut broker = BrokerLink::new(run, prepared, broker, views, history, shared, &network.recorder)
            .step("start writing the log")?;
        broker.prepare_for_commands(plan).step("answer the broker")?;
        let sources = PolicyFiles::open(&run.options.controls, run.layered.is_some());
        let mut session = Self {
            run,
            prepared,
            policy: PolicyInForce { plan: Cow::Borrowed(plan), sources, added: Vec::new() },
            control,
            job,
            limits,
            network,
            signing_agent,
            broker,
            control_server,
            commands,
            lifetime,
            turns,
            labels,
            unkept,
            init_pid: init.pid,
            init: Some(init),
        };
        if !session.announce_inherited_labels(inherited) {
            return Err(Error::Refused("not starting".to_owned()));
        }
        session.control.send(&Order::Start, &[]).step("start the command")?;

        Ok(session)
    }

    /// Returns when nothing runs inside any longer, and all that the command wrote has been passed on.
    pub fn serve(mut self) -> Ended {
        let ending = self.attend().unwrap_or_else(Ending::Aborted);
        if matches!(ending, Ending::Signalled(_) | Ending::TimedOut | Ending::Aborted(_)) {
            stop_waiting_for_readers();
        }
        let ending = match ending {
            Ending::Signalled(_) if self.lifetime.is_over => Ending::Exited(0),
            other => other,
        };
        let was_interrupted = self.job.was_interrupted();
        let fatal_limit =
            self.limits.finish(matches!(ending, Ending::Exited(1..) | Ending::Signalled(ABORT)));
        // Init empties the sandbox before it reports an ending, so its own exit can overlap with our last
        // work. Where it reported none, it is ended here.
        if matches!(ending, Ending::Aborted(_)) {
            self.init = None;
        }
        let unkept_notice = self.unkept.notice(&self.prepared.sandbox.steps, &self.prepared.view.places);
        self.close();
        Ended { ending, fatal_limit, unkept_notice, was_interrupted }
    }

    fn attend(&mut self) -> Result<Ending, Failure> {
        loop {
            let ready = self.wait()?;
            if ready.limits {
                self.limits.pump();
            }
            if ready.network {
                self.start_gateway()?;
            }
            if ready.launcher {
                self.greet_launcher();
            }
            if ready.label {
                self.gain_labels();
            }
            if ready.turn {
                self.snapshot_turn();
            }
            if ready.control_socket {
                for call in Vec::from_iter(self.control_server.iter().flat_map(ControlServer::calls)) {
                    self.answer(&call);
                }
            }
            self.end_if_abandoned(ready.owner);
            if let Some(relay) = &mut self.job.relay {
                relay.pump(ready.terminal);
            }
            if ready.signal {
                self.handle_signals();
            }
            if ready.report
                && let Some(ending) = self.handle_report()?
            {
                return Ok(ending);
            }
            if ready.question {
                self.broker.start_answering().step("answer the broker")?;
            }
        }
    }

    /// Takes one report from init. Returns the ending if that is what it says.
    fn handle_report(&mut self) -> Result<Option<Ending>, Failure> {
        let (report, mut descriptors) = self.control.receive().step("hear from the sandbox's init")?;
        match report {
            Report::Ended(ending) => return Ok(Some(ending)),
            Report::Listener => {
                let listener = descriptors.pop().ok_or(Errno::MFILE).step("start the broker")?;
                self.broker.start_on_host(listener, self.init_pid).step("start the broker")?;
            }
            Report::Counted(started) => self.limits.note_process_count(started),
            // With no terminal, a stop is not the user's doing, and must not put the shim to sleep.
            Report::Stopped if self.job.relay.as_ref().is_some_and(Relay::has_input) => self.suspend(),
            _ => {}
        }
        Ok(None)
    }

    fn start_gateway(&mut self) -> Result<(), Failure> {
        let plan = self.policy.plan.holding(&self.held_labels());
        self.network.start_gateway(&plan, self.init_pid).step("start the gateway")
    }

    /// Sends an order to init. A failure is ignored: if init is gone, its last report is waiting and says
    /// why.
    fn order(&self, order: &Order) {
        let _ = self.control.send(order, &[]);
    }

    /// Ends each part, once nothing inside is left running.
    fn close(mut self) {
        self.turns = None;
        // The labels stay, for the rules of a gateway that starts only now. No further one can be gained.
        if let Some(labels) = &mut self.labels {
            labels.waiting = None;
        }
        self.broker.stop_on_host();
        self.network.recorder.approvals.close();
        self.broker.commands.finish();
        // Without namespaces, init now removes the private directories.
        self.control.hang_up();
        // What the command sent just before it ended is still decided and recorded.
        if self.network.has_traffic_waiting()
            && let Err(failure) = self.start_gateway()
        {
            say(failure.to_string());
        }
        self.network.stop();
        self.signing_agent = None;
        self.init = None;
        self.commands.finish();
        if let Some(relay) = self.job.relay.take() {
            relay.finish();
        }
        self.broker.finish_activity();
        let history = self.broker.history.take();
        let mcp_server = self.network.mcp_server.take();
        drop(self);
        if let Some(Err(error)) = history.map(|history| history.finish()) {
            say(history_error_notice(&error));
        }
        if let Some(server) = mcp_server {
            server.finish();
        }
    }
}

fn history(views: &Arc<Views>) -> Arc<History> {
    let seen = Arc::clone(views);
    let is_read_only = move |path: &std::path::Path| {
        seen.all().iter().all(|view| view.access(path) & (Access::READ | Access::WRITE) == Access::READ)
    };
    let seen = Arc::clone(views);
    let find_git =
        move || aee_files::find_outside("git", |path| seen.all().iter().any(|view| view.could_plant(path)));
    let View { places, rules, .. } = views.launch();
    Arc::new(History::new(places.clone(), rules.clone(), is_read_only, find_git))
}

/// CPU use is measured only where there is a limit to report it against.
fn cpu_sampler(plan: &Plan, init: Pid) -> Option<CpuSampler> {
    plan.limit(Resource::Cpu)?;
    Some(Arc::new(move || ProcessTree::new(init).cpus_used(CPU_SAMPLE_TIME)))
}
