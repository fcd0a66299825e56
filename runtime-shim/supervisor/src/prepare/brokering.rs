//! Chooses which system calls wait for the broker, and sets the broker up to run in the sandbox's init.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use aee_bpf::{Instruction, MAX_INSTRUCTIONS, followed_by, replace_verdict};
use aee_broker::{Coverage, FileSetup, Service, Setup};
use aee_confine::{Channel, Context, Filters, Mediation, SOCKET_ABI};
use aee_files::{NO_LISTENER, Regions, Unenforced};
use aee_plan::{Access, Effect};

use super::{LandlockOnlyMode, Prepared};
use crate::error::Error;
use crate::options::Options;

/// The supervisor's ends of the broker's channels.
pub struct BrokerChannels {
    pub questions: Channel,
    /// Without namespaces, the broker forwards the calls that concern the host over this channel.
    pub forwarded: Option<Channel>,
    /// With a log, the broker reports programs and changes of files on this stream.
    pub activity: Option<UnixStream>,
}

impl Prepared {
    /// Sets the sandbox's seccomp filters. `regions` is what mounts and Landlock give in the mode about to be
    /// tried.
    pub(super) fn choose_brokered_calls(&mut self, options: &Options, regions: Regions) -> Result<(), Error> {
        if !self.host.has_listener {
            return self.broker_nothing(options, &regions);
        }
        let coverage = self.coverage(options, &regions);
        self.sandbox.filters = filters(options, coverage)?;
        self.sandbox.files = if coverage.scope.writes {
            Mediation::AllWrites(self.direct_writes())
        } else if coverage.has_files() {
            Mediation::Some
        } else {
            Mediation::None
        };
        self.host.brokered =
            self.view.rules.narrowing(&regions).iter().map(|rule| rule.text.origin.clone()).collect();
        self.host.coverage = coverage;
        self.regions = regions;
        Ok(())
    }

    /// Sets the filters on a host with no seccomp listener, and notes the rules that then go unenforced.
    fn broker_nothing(&mut self, options: &Options, regions: &Regions) -> Result<(), Error> {
        let mut program = options.plan.seccomp.program.clone();
        if self.sandbox.landlock_only.is_some() {
            program = followed_by(&program, &aee_broker::filter_without_broker(self.sandbox.landlock_abi));
            for rule in self.view.rules.narrowing(regions) {
                let reason = format!("{NO_LISTENER}, and no namespaces");
                self.host.unenforced.push(Unenforced { origin: rule.text.origin.clone(), reason });
            }
        }
        self.sandbox.filters = Filters { notifying: None, plain: Some(program) };
        if options.trace {
            return Err(Error::Refused(format!("cannot trace the command: {NO_LISTENER}")));
        }
        Ok(())
    }

    fn coverage(&self, options: &Options, regions: &Regions) -> Coverage {
        let landlock_abi = self.sandbox.landlock_abi;
        let is_landlock_only = self.sandbox.landlock_only.is_some();
        let mut scope = self.view.scope(regions);
        // Only the broker can rename a directory of an overlay.
        scope.writes |= options.copy_on_write || is_landlock_only;
        // The log has only the changes that the broker makes.
        let records_activity = options.has_log();
        scope.writes |= records_activity;
        // Any file may carry a label from an earlier run, and any that is written may have to carry one.
        if !self.labels.declared.is_empty() {
            (scope.reads, scope.writes, scope.execs) = (true, true, true);
        }
        // Landlock would let the command open what a mount should cover, so the broker decides that too.
        for (_, surplus) in self.landlock_only_mode.iter().flat_map(|mode| &mode.root.covered) {
            scope.reads |= surplus.contains(Access::READ);
            scope.execs |= surplus.contains(Access::EXEC);
        }
        // A probe opens refs, and writes nothing.
        scope.history &= options.probe.is_none();
        let connects = !is_landlock_only && landlock_abi < SOCKET_ABI;
        let shields_launcher = options.stay.is_some();
        let mut coverage = Coverage {
            landlock_abi,
            is_landlock_only,
            scope,
            connects,
            debuggers: false,
            shields_launcher,
            records_activity,
            decides_commands: options.plan.needs_tracer_for_commands() && !self.host.refuses_tracing,
        };
        let allows_ptrace = options
            .plan
            .seccomp
            .rules
            .iter()
            .any(|rule| rule.effect == Effect::Allow && rule.calls.iter().any(|call| call == "ptrace"));
        coverage.debuggers = (allows_ptrace || options.learner.is_some())
            && (coverage.has_files() || coverage.decides_commands || options.trace);
        coverage
    }

    /// Returns the grants that the command opens for writing itself. Devices and /proc behave according to
    /// who opens them, so the broker leaves them alone where no rule narrows them.
    fn direct_writes(&self) -> Vec<PathBuf> {
        let sandbox = &self.sandbox;
        let rules = &self.view.rules;
        let grants: Vec<_> = match &sandbox.landlock_only {
            Some(landlock_only) => {
                landlock_only.grants.iter().map(|(path, access)| (path, *access)).collect()
            }
            None => sandbox.steps.iter().map(|step| (&step.path, step.grant)).collect(),
        };
        let is_direct = |(path, access): &(&PathBuf, Access)| {
            let is_device = path.starts_with("/dev")
                && !path.starts_with("/dev/shm")
                && (!path.is_dir() || path.ends_with("pts"));
            access.contains(Access::WRITE)
                && (is_device || path.as_os_str() == "/proc")
                && !rules.reaches_beneath(&rules.position(path))
                && sandbox.landlock_abi > 0
        };
        grants.into_iter().filter(is_direct).map(|(path, _)| path.clone()).collect()
    }

    /// Returns the broker, for init to run, and the channels that lead to it.
    pub fn broker(&self, options: &Options) -> Result<(Service, BrokerChannels), Error> {
        let pair = || Channel::pair().step("create the broker's channel");
        let places = &self.view.places;
        let (questions, supervisor) = pair()?;
        let (forwarded, host) = self.sandbox.landlock_only.is_some().then(pair).transpose()?.unzip();
        let remotes =
            self.host.coverage.scope.history.then(|| aee_history::local_remotes(places)).transpose()?;
        let files = FileSetup {
            places: places.clone(),
            rules: self.view.rules.clone(),
            regions: self.regions.clone(),
            is_layered: options.copy_on_write,
            direct_writes: if let Mediation::AllWrites(direct) = &self.sandbox.files {
                direct.clone()
            } else {
                Vec::new()
            },
            repositories: places
                .repository
                .directories()
                .last()
                .cloned()
                .into_iter()
                .chain(remotes.into_iter().flatten())
                .collect(),
            sockets: if self.host.coverage.connects || host.is_some() {
                self.view.sockets()?
            } else {
                Vec::new()
            },
            labels: self.labels.clone(),
            root: self.landlock_only_mode.as_ref().map(LandlockOnlyMode::root_setup),
        };
        let coverage = self.host.coverage;
        let policy = options.plan.seccomp.program.clone();
        let streams = coverage.records_activity.then(UnixStream::pair).transpose();
        let (reported, activity) = streams.step("create the broker's channel")?.unzip();
        let service = Service::new(Setup {
            coverage,
            policy,
            is_observed: options.trace,
            files,
            commands: options.plan.commands.clone(),
            supervisor,
            host,
            activity,
        });
        Ok((service, BrokerChannels { questions, forwarded, activity: reported }))
    }
}

/// Joins the policy's filter to the broker's.
///
/// In the joined filter, a call that the policy refuses waits for the broker, which names it and then refuses
/// it. Where the two are too long for one filter they are installed apart, and such calls go unnamed.
fn filters(options: &Options, coverage: Coverage) -> Result<Filters, Error> {
    let policy = &options.plan.seccomp.program;
    let brokers = aee_broker::filter(coverage);
    let joined = followed_by(policy, &brokers);
    let notifying = match options.trace {
        true => aee_denials::tracing_filter(&joined),
        false => replace_verdict(&joined, Instruction::EPERM, Instruction::NOTIFY),
    };
    if notifying.len() <= MAX_INSTRUCTIONS {
        Ok(Filters { notifying: Some(notifying), plain: None })
    } else if options.trace {
        Err(Error::Refused("the system-call conditions leave no room in the filter for --trace".to_owned()))
    } else {
        Ok(Filters { notifying: Some(brokers), plain: Some(policy.clone()) })
    }
}
