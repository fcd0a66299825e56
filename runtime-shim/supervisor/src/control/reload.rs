//! `reload`: everything that can fail is done first, and then the gateway's rules and the eBPF maps are swapped.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::path::PathBuf;

use aee_control::Reply;
use aee_plan::{Maps, Plan, printable};

use crate::audit::{Action, Decision, policy_hash};
use crate::network::{Endpoints, Programs};
use crate::notice::say;
use crate::session::Session;
use crate::{Reloaded, enforcement};

const HASH_DIGITS: usize = 32;

impl Session<'_> {
    pub(super) fn reload(&mut self, hash: Option<&str>) -> Reply {
        let Some(read) = &self.facts.options.reload else { return Reply::default() };
        let read = self.facts.layered.map_or_else(|| Ok(read()), |layered| layered.on_the_host(read));
        let Reloaded { plan, mut diagnostics } = read
            .unwrap_or_else(|error| Reloaded { plan: Err(error.to_string()), diagnostics: String::new() });
        let swap = |(plan, files): (Plan, Vec<PathBuf>)| {
            aee_plan::check_reloadable(&self.plan, &plan).map_err(|error| error.to_string())?;
            self.vouch(&plan, &files, hash, &mut diagnostics)?;
            self.swap(plan, &mut diagnostics)
        };
        let result = plan.and_then(swap).map_err(|why| {
            let message = format!("not reloaded, so the old policy stays: {why}");
            let decision = Decision {
                action: Action::Denied,
                request: "reload".to_owned(),
                rule: None,
                message: &message,
            };
            self.recorder.audit.control("Reload", &decision, None);
            message
        });
        Reply { diagnostics, ..result.into() }
    }

    fn swap(&mut self, plan: Plan, diagnostics: &mut String) -> Result<String, String> {
        let facts = self.facts;
        self.start_gateway().map_err(|failure| failure.to_string())?;
        let running = self.running.as_ref().ok_or("the gateway is not running")?;
        if let Some(rule) = plan.network.inspect.first().filter(|_| !running.inspects) {
            return Err(format!(
                "{} is the first inspected rule, and the sandbox does not trust the gateway; start it with --name to add one later",
                rule.origin.rule
            ));
        }
        let locks = |plan: &Plan| {
            let rules = plan.network.inspect.iter();
            Vec::from_iter(rules.flat_map(|rule| rule.locked.iter().map(|file| (file.clone(), rule.service))))
        };
        let read = locks(&facts.options.plan);
        if let Some((file, _)) = locks(&plan).into_iter().find(|lock| !read.contains(lock)) {
            return Err(format!(
                "the lockfile {file} was not read at the launch, and the sandbox may have changed it since"
            ));
        }

        let (mut ports, open) = (plan.network.listening(), self.plan.network.listening());
        ports.retain(|port, _| !open.contains_key(port) && self.kernel.is_none());
        self.host.unenforced.clear();
        let mut more = Endpoints::listen(ports, &mut self.host.unenforced);
        let (mut notices, stops) =
            enforcement::shortfall(&self.host.enforcement_of_rules(&plan), facts.options.best_effort);
        if stops {
            return Err(notices.join("; "));
        }
        let path = facts.sandbox.environment.get(OsStr::new("PATH"));
        more.programs = Programs::find(&plan.network, &facts.view.places, path, &mut notices);
        diagnostics.extend(notices.iter().map(|notice| format!("aee: {}\n", printable(notice))));
        let write = |kernel: &mut crate::network::Kernel| {
            let maps = Maps::new(&plan).map_err(|error| error.to_string())?;
            kernel.rules.write(&maps).map(|()| maps).map_err(|error| error.to_string())
        };
        let maps = self.kernel.as_mut().map(write).transpose()?;
        if plan.network.host_loopback() != self.plan.network.host_loopback() {
            running
                .redirect(&plan)
                .map_err(|error| format!("cannot change the sandbox's nftables rules: {error}"))?;
        }

        let hash = policy_hash(&plan);
        let message = format!("reloaded; the policy's hash is {hash}");
        if !self.recorder.audit.reload(
            &Decision {
                action: Action::Observed,
                request: "reload".to_owned(),
                rule: None,
                message: &message,
            },
            &hash,
        ) {
            let _ = running.redirect(&self.plan);
            return Err("it could not be written to the audit log".to_owned());
        }
        facts.server.iter().for_each(|server| server.relay.reload(&plan.network));
        let switched = self
            .kernel
            .as_mut()
            .zip(maps)
            .map(|(kernel, maps)| kernel.switch(maps, &plan.network, facts.init));
        let swapped =
            switched.transpose().map_err(std::io::Error::other).and_then(|_| running.reload(&plan, more));
        self.plan = Cow::Owned(plan);
        if let Err(error) = swapped {
            // Half of each policy is neither.
            self.order(&aee_confine::Order::Kill);
            say(format!("the sandbox was ended, since its new policy could not be put in force: {error}"));
            return Err(format!("{error}; the sandbox was ended"));
        }
        say("the policy was reloaded");
        Ok(message)
    }

    /// A policy that the sandbox could have written is taken only by its hash, once its changes have been shown.
    fn vouch(
        &self,
        plan: &Plan,
        files: &[PathBuf],
        wanted: Option<&str>,
        diagnostics: &mut String,
    ) -> Result<(), String> {
        let (hash, view) = (policy_hash(plan), self.facts.view);
        if let Some(wanted) = wanted {
            return (wanted.len() >= HASH_DIGITS && hash.starts_with(wanted)).then_some(()).ok_or_else(|| {
                format!("--hash takes at least the first {HASH_DIGITS} digits of the policy's hash, and it has another")
            });
        }
        let Some(file) = files.iter().find(|file| self.facts.sources.could_be_the_sandboxs(file, view))
        else {
            return Ok(());
        };
        let mut changes = String::new();
        for (word, own, other) in [("gone", &*self.plan, plan), ("new", plan, &*self.plan)] {
            let (differing, enforcement_of_rules) =
                (own.origins_missing_from(other), self.host.enforcement_of_rules(own));
            for rule in enforcement_of_rules.iter().filter(|rule| differing.contains(rule.origin)) {
                changes += &format!(
                    "aee: {word}: {}\n",
                    printable(&format!("{}: {}", rule.origin.rule, (rule.text)()))
                );
            }
        }
        *diagnostics += &changes;
        changes.is_empty().then_some(()).ok_or_else(|| {
            let (file, hash) = (view.places.spell(file), hash.get(..HASH_DIGITS).unwrap_or_default());
            format!("{file} is new or was replaced where the sandbox can write, so it may have had a hand in it; if these changes are yours, reload with: --hash {hash}")
        })
    }
}
