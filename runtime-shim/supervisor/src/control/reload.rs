//! `reload`: everything that can fail is done first, and then the gateway's rules and the eBPF maps are swapped.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use aee_control::Reply;
use aee_plan::{Access, Maps, Origin, Plan, Resource};
use serde::Serialize;
use serde_json::Value;

use crate::audit::{Action, Decision, policy_hash};
use crate::network::{Endpoints, Programs};
use crate::notice::say;
use crate::session::Session;
use crate::{Reloaded, holding};

impl Session<'_> {
    pub(super) fn reload(&mut self) -> Reply {
        let Some(read) = &self.facts.options.reload else { return Reply::default() };
        let read = self.facts.layered.map_or_else(|| Ok(read()), |layered| layered.on_the_host(read));
        let Reloaded { plan, mut diagnostics } = read
            .unwrap_or_else(|error| Reloaded { plan: Err(error.to_string()), diagnostics: String::new() });
        let result =
            plan.and_then(|(plan, files)| self.swap(plan, &files, &mut diagnostics)).map_err(|why| {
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

    fn swap(&mut self, plan: Plan, files: &[PathBuf], diagnostics: &mut String) -> Result<String, String> {
        let facts = self.facts;
        fixed_at_launch(&self.plan, &plan)?;
        if let Some(file) = files.iter().find(|file| self.could_have_written(file)) {
            let file = facts.view.places.spell(file);
            return Err(format!(
                "it now uses {file}, which the sandbox can write; keep that file outside the grants"
            ));
        }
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
            Vec::from_iter(
                rules.flat_map(|rule| rule.locked.iter().map(|file| (file.to_string(), rule.service))),
            )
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
        let (mut notices, stops) = holding::shortfall(&self.host.holdings(&plan), facts.options.best_effort);
        if stops {
            return Err(notices.join("; "));
        }
        let path = facts.sandbox.environment.get(OsStr::new("PATH"));
        more.programs = Programs::find(&plan.network, &facts.view.places, path, &mut notices);
        diagnostics.extend(notices.iter().map(|notice| format!("aee: {}\n", aee_plan::printable(notice))));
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

    /// The files of the launch are read-only inside. One that is new to the policy may be the sandbox's work.
    fn could_have_written(&self, file: &Path) -> bool {
        let (view, found) = (self.facts.view, aee_layout::resolve(file));
        let is_layered =
            |path: &Path| self.facts.layered.is_some() && path.starts_with(&view.places.workspace);
        let mut paths = found.links.iter().map(|link| &link.at).chain([&found.path]);
        !self.facts.options.controls.iter().any(|known| known == file)
            && paths.any(|path| view.access(path).has(Access::WRITE) && !is_layered(path))
    }
}

/// Rules are compared by what they say, wherever they stand.
fn fixed_at_launch(old: &Plan, new: &Plan) -> Result<(), String> {
    let kinds = |plan: &Plan| {
        let is_fixed = |resource| !matches!(resource, Resource::Upload | Resource::Tokens);
        let limits = plan.limits.iter().filter_map(|limit| plan.limit(limit.parts().0.resource));
        let limits = limits.filter(|(quota, _)| is_fixed(quota.resource));
        [
            ("a rule on files", meanings(&plan.files.rules, |rule| &rule.origin)),
            ("a private directory or cache", meanings(&plan.files.directories, |rule| &rule.origin)),
            ("a rule on the environment", meanings(&plan.env.rules, |rule| &rule.origin)),
            ("a variable", meanings(&plan.env.values, |rule| &rule.origin)),
            ("a rule on system calls", meanings(&plan.seccomp.rules, |rule| &rule.origin)),
            ("a rule on GPUs", meanings(&plan.gpu, |rule| &rule.origin)),
            ("a secret", meanings(&plan.secrets, |rule| &rule.origin)),
            ("a limit", limits.map(|(quota, origin)| (format!("{quota:?}"), origin.rule.clone())).collect()),
        ]
    };
    for ((kind, old), (_, new)) in kinds(old).into_iter().zip(kinds(new)) {
        let only_in = |own: &BTreeMap<String, String>, other: &BTreeMap<_, _>| {
            own.iter().find(|(meaning, _)| !other.contains_key(*meaning)).map(|(_, rule)| rule.clone())
        };
        let added = only_in(&new, &old).map(|rule| format!("{rule} adds or changes {kind}"));
        if let Some(change) =
            added.or_else(|| only_in(&old, &new).map(|rule| format!("{kind} is gone, which was at {rule}")))
        {
            return Err(format!(
                "{change}; that is fixed in the kernel at the launch, so it takes a restart"
            ));
        }
    }
    Ok(())
}

/// Each rule without its origin, and where it was written.
fn meanings<R: Serialize>(rules: &[R], origin: impl Fn(&R) -> &Origin) -> BTreeMap<String, String> {
    let meaning = |rule: &R| {
        let mut value = serde_json::to_value(rule).unwrap_or_default();
        value.get_mut("origin").map(Value::take);
        (value.to_string(), origin(rule).rule.clone())
    };
    rules.iter().map(meaning).collect()
}
