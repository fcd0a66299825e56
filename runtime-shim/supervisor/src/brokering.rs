//! Settles which calls wait for the broker, and sets it up to run in the sandbox's init.

use std::path::PathBuf;

use aee_broker::{Coverage, FileSetup, Service, Setup};
use aee_confine::{Channel, Context, Filters, Mediation, SOCKET_ABI};
use aee_files::{NO_LISTENER, Regions, Unenforced};
use aee_plan::{Access, Effect};

use crate::landlock_only::LandlockOnlyMode;
use crate::launch::Prepared;
use crate::{Error, Options, trace};

/// The kernel's limit for one filter.
pub const MAX_INSTRUCTIONS: usize = 4096;

/// The supervisor's ends of the broker's channels.
pub struct BrokerChannels {
    pub questions: Channel,
    /// Where there are no namespaces.
    pub forwarded: Option<Channel>,
}

impl Prepared {
    /// `regions` is the sandbox's view in the mode that is about to be tried.
    pub fn settle_brokering(&mut self, options: &Options, regions: Regions) -> Result<(), Error> {
        let (seccomp, landlock_abi) = (&options.plan.seccomp, self.sandbox.landlock_abi);
        if !self.host.has_listener {
            let plain = match self.sandbox.landlock_only {
                Some(_) => aee_broker::followed_by(
                    &seccomp.program,
                    &aee_broker::filter_without_broker(landlock_abi),
                ),
                None => seccomp.program.clone(),
            };
            self.sandbox.filters = Filters { notifying: None, plain: Some(plain) };
            if self.sandbox.landlock_only.is_some() {
                let (reason, narrowing) =
                    (format!("{NO_LISTENER}, and no namespaces"), self.view.rules.narrowing(&regions));
                let unheld = narrowing
                    .iter()
                    .map(|rule| Unenforced { origin: rule.text.origin.clone(), reason: reason.clone() });
                self.host.unenforced.extend(unheld);
            }
            return match options.trace {
                true => Err(Error::Refused(format!("cannot trace the command: {NO_LISTENER}"))),
                false => Ok(()),
            };
        }
        let (mut scope, is_landlock_only) = (self.view.scope(&regions), self.sandbox.landlock_only.is_some());
        // Only the broker can rename a directory of an overlay.
        scope.writes |= options.copy_on_write || is_landlock_only;
        // Landlock would let the command open what a mount should cover, so the broker decides that too.
        for (_, surplus) in
            self.landlock_only_mode.iter().flat_map(|landlock_only_mode| &landlock_only_mode.root.covered)
        {
            scope.reads |= surplus.has(Access::READ);
            scope.execs |= surplus.has(Access::EXEC);
        }
        // A probe opens refs, and writes nothing.
        scope.history &= options.probe.is_none();
        let connects = !is_landlock_only && landlock_abi < SOCKET_ABI;
        let mut coverage = Coverage { landlock_abi, is_landlock_only, scope, connects, debuggers: false };
        let allows_ptrace = seccomp
            .rules
            .iter()
            .any(|rule| rule.effect == Effect::Allow && rule.calls.iter().any(|call| call == "ptrace"));
        coverage.debuggers =
            (allows_ptrace || options.learner.is_some()) && (coverage.has_files() || options.trace);

        let own = aee_broker::filter(coverage);
        let both = aee_broker::followed_by(&seccomp.program, &own);
        self.sandbox.filters = match options.trace {
            true => Filters { notifying: Some(trace::filter(&both)?), plain: None },
            false if both.len() <= MAX_INSTRUCTIONS => {
                Filters { notifying: Some(aee_broker::notifying(&both)), plain: None }
            }
            false => Filters { notifying: Some(own), plain: Some(seccomp.program.clone()) },
        };
        self.sandbox.files = match () {
            () if scope.writes => Mediation::AllWrites(self.direct_writes()),
            () if coverage.has_files() => Mediation::Some,
            () => Mediation::None,
        };
        self.host.brokered =
            self.view.rules.narrowing(&regions).iter().map(|rule| rule.text.origin.rule.clone()).collect();
        (self.host.coverage, self.regions) = (coverage, regions);
        Ok(())
    }

    /// Devices and /proc go by who opens them, so the command does that itself where no rule narrows them.
    fn direct_writes(&self) -> Vec<PathBuf> {
        let (sandbox, rules) = (&self.sandbox, &self.view.rules);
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
            access.has(Access::WRITE)
                && (is_device || path.as_os_str() == "/proc")
                && !rules.reaches_beneath(&rules.position(path))
                && sandbox.landlock_abi > 0
        };
        grants.into_iter().filter(is_direct).map(|(path, _)| path.clone()).collect()
    }

    pub fn broker(&self, options: &Options) -> Result<(Service, BrokerChannels), Error> {
        let pair = || Channel::pair().step("create the broker's channel");
        let ((questions, supervisor), places) = (pair()?, &self.view.places);
        let (forwarded, host) = self.sandbox.landlock_only.is_some().then(pair).transpose()?.unzip();
        let remotes = self.host.coverage.scope.history.then(|| aee_history::local_remotes(places));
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
                self.view.sockets()
            } else {
                Vec::new()
            },
            root: self.landlock_only_mode.as_ref().map(LandlockOnlyMode::root_setup),
        };
        let (coverage, policy) = (self.host.coverage, options.plan.seccomp.program.clone());
        let service =
            Service::new(Setup { coverage, policy, is_observed: options.trace, files, supervisor, host });
        Ok((service, BrokerChannels { questions, forwarded }))
    }
}
