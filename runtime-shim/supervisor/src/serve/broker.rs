//! Holds the supervisor's side of the broker, whose threads each start when they are first needed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aee_broker::{HostBroker, Serving};
use aee_confine::Channel;
use aee_denials::{DenialReporter, DenialSettings, Tracer};
use aee_files::{NO_LISTENER, Views};
use aee_gateway::{Lockfiles, Secrets};
use aee_history::History;
use aee_output::Notices;
use aee_plan::Plan;
use rustix::process::Pid;

use super::Run;
use super::activity::{ActivityWriter, announce_gap};
use super::answers::Answerer;
use super::command_rules::CommandJudge;
use crate::network::{Recorder, raise_descriptor_limit};
use crate::prepare::{BrokerChannels, Prepared};

/// The threads that serve the broker, or what each will be started with.
pub struct BrokerLink {
    /// This waits for the broker's first question.
    idle_answerer: Option<(Answerer, Channel, Option<Tracer>)>,
    /// Without namespaces, this waits for the command's seccomp listener.
    idle_host_broker: Option<HostBroker>,
    host_broker: Option<Serving>,
    activity: Option<ActivityWriter>,
    pub history: Option<Arc<History>>,
    pub views: Arc<Views>,
    pub commands: Arc<CommandJudge>,
}

impl BrokerLink {
    pub fn new(
        run: Run<'_>,
        prepared: &Prepared,
        channels: BrokerChannels,
        views: Arc<Views>,
        history: Option<Arc<History>>,
        (secrets, lockfiles): (Arc<Secrets>, Arc<Lockfiles>),
        recorder: &Arc<Recorder>,
    ) -> io::Result<Self> {
        let options = run.options;
        let commands =
            Arc::new(CommandJudge::new(&options.plan.commands, Arc::clone(recorder), Arc::clone(&secrets)));
        let start_writer = |init| ActivityWriter::start(init, Arc::clone(run.audit), secrets);
        let activity = channels.activity.map(start_writer).transpose()?;
        if activity.is_none() && options.has_log() {
            announce_gap(
                run.audit,
                &format!("the log will name no programs and no changes of files: {NO_LISTENER}"),
            );
        }
        let mode = prepared.landlock_only_mode.as_ref();
        let settings = DenialSettings {
            syscall_rules: options.plan.seccomp.rules.clone(),
            is_traced: options.trace,
            is_rehearsal: options.probe.is_some(),
        };
        let denials = Arc::new(DenialReporter::new(settings, Arc::clone(&views), Arc::clone(run.audit)));
        let tracer = options.trace.then(|| {
            Tracer::new(
                options.plan.seccomp.program.clone(),
                options.learner.clone().map(|learner| learner as _),
                (&prepared.sandbox.steps, mode.map(|mode| mode.root.table.clone())),
                Arc::clone(&denials),
            )
        });
        let answerer = Answerer {
            views: Arc::clone(&views),
            denials,
            history: history.clone(),
            lockfiles,
            commands: Arc::clone(&commands),
            label_gate: recorder.label_gate.clone(),
            notices: Notices::default(),
        };
        Ok(Self {
            idle_answerer: Some((answerer, channels.questions, tracer)),
            idle_host_broker: mode
                .zip(channels.forwarded)
                .map(|(mode, forwarded)| mode.host_broker(forwarded)),
            host_broker: None,
            activity,
            history,
            views,
            commands,
        })
    }

    /// Returns the channel of the broker's questions, for as long as no thread reads it.
    pub fn idle_questions(&self) -> Option<BorrowedFd<'_>> {
        self.idle_answerer.as_ref().map(|(_, questions, _)| questions.as_fd())
    }

    pub fn start_answering(&mut self) -> io::Result<()> {
        self.idle_answerer
            .take()
            .map_or(Ok(()), |(answerer, questions, tracer)| answerer.start(questions, tracer))
    }

    /// Starts answering if `plan` has rules on commands. Init sends those questions from its event loop, so they
    /// must be read even while the main thread waits for init.
    pub fn prepare_for_commands(&mut self, plan: &Plan) -> io::Result<()> {
        if plan.commands.is_empty() { Ok(()) } else { self.start_answering() }
    }

    /// Starts the half of the broker that acts on the host for a sandbox without namespaces.
    pub fn start_on_host(&mut self, listener: OwnedFd, init: Pid) -> io::Result<()> {
        if let Some(broker) = self.idle_host_broker.take() {
            raise_descriptor_limit();
            self.host_broker = Some(broker.start(listener, init)?);
        }
        Ok(())
    }

    /// Returns once all that the sandbox did is in the log. Call it when init has ended.
    pub fn finish_activity(&mut self) {
        if let Some(writer) = self.activity.take() {
            writer.finish();
        }
    }

    pub fn stop_on_host(&mut self) {
        if let Some(serving) = self.host_broker.take() {
            serving.finish();
        }
    }
}
