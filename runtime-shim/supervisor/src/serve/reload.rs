//! Replaces the rules of a running sandbox.
//!
//! Everything that can fail is done first, and then the gateway's rules, the eBPF maps and the broker's rules
//! are swapped. If the swap itself fails the sandbox is ended, since half of each policy is neither.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use aee_audit::{Action, ControlActivity, Decision, policy_hash};
use aee_confine::{Context, Failure, Order};
use aee_control::Reply;
use aee_output::say;
use aee_plan::{Maps, NeedsRestart, Pattern, Plan, printable};

use super::Session;
use super::file_rules::FileRulesError;
use crate::network::{GatewaySetup, NamedPrograms};
use crate::options::PolicySource;

const HASH_DIGITS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub(super) enum ReloadError {
    #[error("{0}")]
    Unreadable(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    NeedsRestart(#[from] NeedsRestart),
    #[error(transparent)]
    Files(#[from] FileRulesError),
    #[error("--hash takes at least the first {HASH_DIGITS} digits of the policy's hash, and it has another")]
    WrongHash,
    #[error(
        "{file} is new or was replaced where the sandbox can write, so it may have had a hand in it; if these changes are yours, reload with: --hash {hash}"
    )]
    Unconfirmed { file: String, hash: String },
    #[error(transparent)]
    GatewayStart(#[from] Failure),
    #[error("the gateway is not running")]
    NoGateway,

    #[error("the lockfile {0} was not read at the launch, and the sandbox may have changed it since")]
    NewLockfile(Pattern),
    #[error("{}", .0.join("; "))]
    Unenforced(Vec<String>),
    #[error(transparent)]
    Maps(#[from] aee_plan::TooLarge),
    #[error(transparent)]
    Ebpf(#[from] aee_direct::Error),
    #[error("cannot change the sandbox's nftables rules: {0}")]
    Nftables(io::Error),
    #[error("it could not be written to the audit log")]
    NotRecorded,
    #[error("{0}; the sandbox was ended")]
    HalfSwapped(io::Error),
}

fn decision(action: Action, message: &str) -> Decision<'_> {
    Decision { action, request: "reload".to_owned(), rule: None, message }
}

impl Session<'_> {
    /// Reads the policy again, and puts it in force. `hash` is what the caller says that its hash starts
    /// with.
    pub(super) fn reload(&mut self, hash: Option<&str>) -> Reply {
        let mut diagnostics = String::new();
        let read = self.read_policy(&self.policy.added, hash, &mut diagnostics);
        let reloaded = read.and_then(|(plan, files)| self.replace_plan(plan, &files, &mut diagnostics));
        let reply =
            reloaded.inspect(|_| say("the policy was reloaded")).map(Reply::done).unwrap_or_else(|why| {
                let message = format!("not reloaded, so the old policy stays: {why}");
                self.run.audit.control(ControlActivity::Reload, &decision(Action::Denied, &message), None);
                Reply::failed(message)
            });
        Reply { diagnostics, ..reply }
    }

    /// Runs `work` on the policy's source, with the host's files in view even under `--copy-on-write`.
    pub(super) fn with_source<T: Send>(
        &self,
        work: impl Fn(&dyn PolicySource) -> T + Send + Sync,
    ) -> io::Result<T> {
        let source = self.run.options.source.as_deref().ok_or(io::ErrorKind::Unsupported)?;
        self.run.layered.map_or_else(
            || Ok(work(source)),
            |layered| layered.on_the_host(&|| work(source)).map_err(io::Error::other),
        )
    }

    /// Compiles the policy with the `added` statements, and checks that it may replace the one in force. Returns
    /// the plan with the files that it came from.
    pub(super) fn read_policy(
        &self,
        added: &[String],
        hash: Option<&str>,
        diagnostics: &mut String,
    ) -> Result<(Plan, Vec<PathBuf>), ReloadError> {
        let read = self
            .with_source(|source| source.read(added))
            .map_err(|error| ReloadError::Unreadable(error.into()))?;
        *diagnostics = read.diagnostics;
        let (plan, files) = read.plan.map_err(ReloadError::Unreadable)?;
        aee_plan::check_reloadable(&self.policy.plan, &plan)?;
        self.check_authorship(&plan, &files, hash, diagnostics)?;
        Ok((plan, files))
    }

    /// Refuses a policy that the sandbox could have written, unless the caller gives its hash. The refusal
    /// shows its changes, and that hash.
    fn check_authorship(
        &self,
        plan: &Plan,
        files: &[PathBuf],
        wanted_hash: Option<&str>,
        diagnostics: &mut String,
    ) -> Result<(), ReloadError> {
        let hash = policy_hash(plan);
        if let Some(wanted) = wanted_hash {
            let matches = wanted.len() >= HASH_DIGITS && hash.starts_with(wanted);
            return if matches { Ok(()) } else { Err(ReloadError::WrongHash) };
        }
        let view = &self.prepared.view;
        // What an earlier policy let the sandbox write may be its work still.
        let views = self.broker.views.all();
        let is_suspect =
            |file: &&PathBuf| views.iter().any(|view| self.policy.sources.could_be_the_sandboxs(file, view));
        let Some(file) = files.iter().find(is_suspect) else { return Ok(()) };
        let changes = self.changes(plan);
        if changes.is_empty() {
            return Ok(());
        }
        *diagnostics += &changes;
        let hash = hash.get(..HASH_DIGITS).unwrap_or_default().to_owned();
        Err(ReloadError::Unconfirmed { file: view.places.spell(file), hash })
    }

    /// Returns a line for each rule that `new` drops or adds.
    fn changes(&self, new: &Plan) -> String {
        let old = &*self.policy.plan;
        let mut lines = String::new();
        for (word, own, other) in [("gone", old, new), ("new", new, old)] {
            let differing = own.origins_missing_from(other);
            for rule in self.prepared.host.enforcement_of_rules(own) {
                if differing.contains(&rule.origin) {
                    let text = format!("{}: {}", rule.origin.rule, rule.text());
                    lines += &format!("aee: {word}: {}\n", printable(&text));
                }
            }
        }
        lines
    }

    /// Puts `plan` in force, and makes the `controls` read-only inside. They need not exist yet.
    pub(super) fn replace_plan(
        &mut self,
        plan: Plan,
        controls: &[PathBuf],
        diagnostics: &mut String,
    ) -> Result<String, ReloadError> {
        let file_rules = self.prepare_file_rules(&plan, controls, diagnostics)?;
        self.start_gateway()?;
        self.check_lockfiles(&plan)?;
        self.prepared.host.probe_tracing(&plan);
        self.broker.prepare_for_commands(&plan).step("answer the broker")?;
        let additions = self.open_additions(&plan, diagnostics)?;
        let applying = plan.holding(&self.held_labels());
        let network = &mut self.network;
        let running = network.gateway.as_ref().ok_or(ReloadError::NoGateway)?;
        let mut written_maps = None;
        if let Some(ebpf) = &mut network.ebpf {
            let maps = Maps::new(&applying)?;
            ebpf.rules.write(&maps)?;
            written_maps = Some((ebpf, maps));
        }
        if plan.network.host_loopback() != self.policy.plan.network.host_loopback() {
            running.redirect(&plan).map_err(ReloadError::Nftables)?;
        }
        let hash = policy_hash(&plan);
        let message = format!("reloaded; the policy's hash is {hash}");
        if !self.run.audit.reload(&decision(Action::Observed, &message), &hash) {
            let _ = running.redirect(&self.policy.plan);
            return Err(ReloadError::NotRecorded);
        }

        if let Some(server) = &network.mcp_server {
            server.relay.reload(&applying.network);
        }
        let switched =
            written_maps.map_or(Ok(()), |(ebpf, maps)| ebpf.switch(maps, &applying.network, self.init_pid));
        network.host_ports.extend(additions.host_ports());
        let swapped = switched.map_err(io::Error::other).and_then(|()| running.reload(&applying, additions));
        let swapped = swapped.and_then(|()| self.replace_file_rules(file_rules));
        let swapped =
            swapped.and_then(|()| self.broker.commands.replace_rules(&plan.commands, &self.control));
        self.policy.plan = Cow::Owned(plan);
        if let Err(error) = swapped {
            self.order(&Order::Kill);
            say(format!("the sandbox was ended, since its new policy could not be put in force: {error}"));
            return Err(ReloadError::HalfSwapped(error));
        }
        Ok(message)
    }

    /// Lockfiles are read at the launch, so a rule can name only those that it had.
    fn check_lockfiles(&self, plan: &Plan) -> Result<(), ReloadError> {
        let lockfiles = |plan: &Plan| {
            let rules = plan.network.inspect.iter().chain(&plan.network.stdio);
            Vec::from_iter(rules.flat_map(|rule| rule.locked.iter().map(|file| (file.clone(), rule.service))))
        };
        let read = lockfiles(&self.run.options.plan);
        match lockfiles(plan).into_iter().find(|lockfile| !read.contains(lockfile)) {
            Some((file, _)) => Err(ReloadError::NewLockfile(file)),
            None => Ok(()),
        }
    }

    /// Opens the new `listen` ports and finds the programs that `by` names. Fails if a rule would go
    /// unenforced.
    fn open_additions(&mut self, plan: &Plan, diagnostics: &mut String) -> Result<GatewaySetup, ReloadError> {
        let held = self.held_labels();
        let open: BTreeSet<u16> = self.policy.plan.holding(&held).network.listening().into_keys().collect();
        let applying = plan.holding(&held);
        let mut ports = applying.network.listening();
        ports.retain(|port, _| !open.contains(port) && self.network.ebpf.is_none());
        let host = &mut self.prepared.host;
        host.unenforced.clear();
        let mut additions =
            GatewaySetup::listen(ports, self.run.options.stay.is_some(), &mut host.unenforced);
        let shortfall =
            aee_enforcement::shortfall(&host.enforcement_of_rules(plan), self.run.options.best_effort);
        if shortfall.stops {
            return Err(ReloadError::Unenforced(shortfall.lines));
        }
        let mut notices = shortfall.lines;
        let path = self.prepared.sandbox.environment.get(OsStr::new("PATH"));
        additions.programs =
            NamedPrograms::find(&plan.network, &self.prepared.view.places, path, &mut notices);
        diagnostics.extend(notices.iter().map(|notice| format!("aee: {}\n", printable(notice))));
        Ok(additions)
    }
}
