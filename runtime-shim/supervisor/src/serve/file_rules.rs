//! Replaces the file rules of a running sandbox, as one part of a reload.
//!
//! `prepare_file_rules` does all that can be refused, and changes nothing. The rules that the shim made for
//! the launch's controls, secrets and lockfiles are carried over as they are, so no reload lifts one.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use aee_broker::NewRules;
use aee_confine::Mediation;
use aee_files::{Author, Brokering, Obstacle, ReloadError, Replacement, Rule, View};
use aee_plan::{Access, Anchor, FileRule, Files, Origin, Pattern, Plan, printable, stricter_on_writes};

use super::Session;
use crate::prepare::resolve_programs;

#[derive(Debug, thiserror::Error)]
pub enum FileRulesError {
    #[error(transparent)]
    Refused(#[from] ReloadError),
    #[error(transparent)]
    Programs(#[from] crate::error::Error),
    #[error("cannot hand the rules on files to the broker: {0}")]
    Broker(#[from] io::Error),
}

/// File rules that the sandbox can be held to.
pub struct FileRules {
    view: View,
    /// This is `None` if no verdict changes, so that the broker need not hear of them.
    for_broker: Option<NewRules>,
}

impl Session<'_> {
    /// Checks that the file rules of `plan` can be put in force, with each of `controls` read-only. A control
    /// is an absolute path, and need not exist. Those of earlier policies stay read-only.
    pub(super) fn prepare_file_rules(
        &mut self,
        plan: &Plan,
        controls: &[PathBuf],
        diagnostics: &mut String,
    ) -> Result<FileRules, FileRulesError> {
        let mut notices = Vec::new();
        let policy = self.resolve_as_launched(plan, &mut notices)?;
        let mut texts = Vec::from_iter(policy.into_iter().map(|rule| (Author::Policy, rule)));
        texts.extend(self.shims_rules(plan));
        for file in controls {
            let rule =
                aee_files::read_only_controls(std::slice::from_ref(file)).map_err(ReloadError::from)?;
            let holds_it = |(author, known): &(Author, FileRule)| {
                *author == Author::Controls && rule.paths.iter().all(|path| known.paths.contains(path))
            };
            if !texts.iter().any(holds_it) && self.check_new_control(file)? {
                texts.push((Author::Controls, rule));
            }
        }
        if let Some(view) = self.broker.views.relabelled(&texts) {
            return Ok(FileRules { view, for_broker: None });
        }

        self.check_mode(plan, &mut notices)?;
        let direct_writes = match &self.prepared.sandbox.files {
            Mediation::AllWrites(direct) => direct.as_slice(),
            Mediation::None | Mediation::Some => &[],
        };
        let scope = self.prepared.host.coverage.scope;
        let brokering = Brokering { scope, regions: &self.prepared.regions, direct_writes };
        let Replacement { view, notices: warnings } = self.broker.views.replacement(texts, &brokering)?;
        let for_broker = Some(NewRules::encode(&view.rules)?);
        // Init may be waiting for an answer when the rules reach it.
        self.broker.start_answering()?;
        diagnostics
            .extend(notices.iter().chain(&warnings).map(|notice| format!("aee: {}\n", printable(notice))));
        Ok(FileRules { view, for_broker })
    }

    /// Returns once each later access is decided by `rules`. After an error the sandbox must be ended.
    pub(super) fn replace_file_rules(&self, FileRules { view, for_broker }: FileRules) -> io::Result<()> {
        if let Some(history) = self.broker.history.as_ref().filter(|_| for_broker.is_some()) {
            history.add_rules(view.rules.clone());
        }
        // The view comes first, since the broker asks about its new rules at once.
        self.broker.views.put_in_force(view);
        for_broker.map_or(Ok(()), |rules| rules.send(&self.control))
    }

    /// Returns the file rules of `plan` with what the launch found for its programs and GPUs.
    fn resolve_as_launched(
        &self,
        plan: &Plan,
        notices: &mut Vec<String>,
    ) -> Result<Vec<FileRule>, FileRulesError> {
        let launched = &self.run.options.plan;
        let view = self.broker.views.launch();
        let of_policy = view.rules.all().iter().filter(|rule| rule.author == Author::Policy);
        let mut resolved = of_policy.map(|rule| &rule.text).peekable();
        // The launch kept the plan's rules in order, but for those of a GPU that it did not expose. Its rules
        // for the devices come after them.
        let (mut dropped, mut with_programs) = (Vec::new(), Vec::new());
        for rule in &launched.files.rules {
            match resolved.next_if(|kept| kept.origin == rule.origin) {
                None => dropped.push((&rule.origin.rule, rule.effect)),
                Some(kept) if programs(&rule.paths).next().is_some() => {
                    with_programs.push((rule, &kept.paths))
                }
                Some(_) => {}
            }
        }
        let mut rules = plan.files.rules.clone();
        rules.retain(|rule| !dropped.contains(&(&rule.origin.rule, rule.effect)));
        for rule in &mut rules {
            let is_alike =
                |old: &FileRule| old.paths == rule.paths && programs(&old.except).eq(programs(&rule.except));
            if let Some((_, found)) = with_programs.iter().find(|(old, _)| is_alike(old)) {
                rule.paths.clone_from(found);
            }
        }
        for rule in resolved {
            let old = launched.gpu.iter().find(|old| old.origin == rule.origin);
            let new = plan
                .gpu
                .iter()
                .find(|new| old.is_some_and(|old| (old.effect, &old.devices) == (new.effect, &new.devices)));
            rules.push(FileRule {
                origin: new.map_or(&rule.origin, |new| &new.origin).clone(),
                ..rule.clone()
            });
        }
        // A program that is new is looked for now, and must turn out to be granted already.
        if rules.iter().any(|rule| programs(&rule.paths).next().is_some()) {
            let mut files = Cow::Owned(Files { rules, directories: Vec::new() });
            notices.extend(resolve_programs(&mut files, &view.places)?);
            return Ok(files.into_owned().rules);
        }
        Ok(rules)
    }

    /// Returns the shim's own rules that are in force. That of a lockfile gets its line in `plan`.
    fn shims_rules(&self, plan: &Plan) -> Vec<(Author, FileRule)> {
        let moved_to = |origin: &Origin| {
            let old = self.policy.plan.network.inspect.iter().find(|old| old.origin.rule == origin.rule)?;
            let new = plan
                .network
                .inspect
                .iter()
                .find(|new| (new.service, &new.locked) == (old.service, &old.locked))?;
            Some(Origin { because: origin.because.clone(), ..new.origin.clone() })
        };
        let carry_over = |Rule { author, text, .. }: &Rule| match author {
            Author::Policy => None,
            Author::Controls | Author::TrackedSource => Some((*author, text.clone())),
            Author::Lockfile => {
                let origin = moved_to(&text.origin).unwrap_or_else(|| text.origin.clone());
                Some((*author, FileRule { origin, ..text.clone() }))
            }
        };
        self.broker.views.current().rules.all().iter().filter_map(carry_over).collect()
    }

    /// Returns whether the broker is to protect a control that is new. Fails if the sandbox could change it,
    /// and it cannot be protected.
    fn check_new_control(&self, file: &Path) -> Result<bool, ReloadError> {
        let view = self.broker.views.launch();
        let found = aee_files::try_resolve(file)?;
        let mut names = found.links.iter().map(|link| &link.at).chain([&found.path]);
        let is_writable = names.any(|name| view.kernel_access(name).contains(Access::WRITE));
        let is_brokered = self.prepared.host.coverage.scope.writes;
        let why = match is_writable {
            true if !is_brokered => Obstacle::NotBrokered("writes"),
            true if self.run.layered.is_some() => Obstacle::Layered,
            // Where no grant reaches the file, a hard link to it may still lie in one.
            _ => return Ok(is_brokered),
        };
        Err(ReloadError::Control { file: view.places.spell(file), why })
    }

    /// Fails where more than the broker holds the rules: mounts on a host with no listener, and `apply` under
    /// `--copy-on-write`.
    fn check_mode(&self, plan: &Plan, notices: &mut Vec<String>) -> Result<(), ReloadError> {
        if self.prepared.host.has_listener && self.run.layered.is_none() {
            return Ok(());
        }
        let (old, new) = (&self.run.options.plan.files.rules, &plan.files.rules);
        let is_in =
            |rules: &[FileRule], rule: &FileRule| rules.iter().any(|other| other.means_the_same_as(rule));
        let refuse = |rule: &FileRule, why| match is_in(new, rule) {
            true => Err(ReloadError::Added { rule: rule.origin.rule.clone(), why }),
            false => Err(ReloadError::Removed { rule: rule.origin.rule.clone(), why }),
        };
        let changed = new.iter().chain(old).find(|rule| !is_in(old, rule) || !is_in(new, rule));
        let Some(changed) = changed else { return Ok(()) };
        if !self.prepared.host.has_listener {
            return refuse(changed, Obstacle::NoBroker);
        }
        if self.run.layered.is_some() {
            if let Some(rule) = stricter_on_writes(old, new) {
                return refuse(rule, Obstacle::Layered);
            }
            notices.push("`apply` will still refuse what the launch's rules protect".to_owned());
        }
        Ok(())
    }
}

fn programs(paths: &[Pattern]) -> impl Iterator<Item = &Pattern> {
    paths.iter().filter(|path| matches!(path.anchor, Anchor::Program(_)))
}
