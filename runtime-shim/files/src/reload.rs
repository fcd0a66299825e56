//! Judges whether a running sandbox can be held to new file rules, and makes its view under them.
//!
//! The mounts, Landlock and the seccomp filter stay as they were launched. So the new rules are laid out as
//! a launch would lay them out, and the two layouts are compared: they may differ only in rights that the
//! broker takes away. An `allow` with the same paths as at the launch keeps the files that it matched then.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_plan::{Access, Effect, FileRule, Files};
use rustix::fs::FileType;

use crate::layout::{Layout, LayoutBuilder, PathNeeds};
use crate::links::try_resolve;
use crate::rules::{Author, Regions, Rule, Rules, Scope};
use crate::survey::Survey;
use crate::walk::PathMatch;
use crate::{Error, IoFault, View, Views, walk_rules};

/// What a launch found on the disk and made its layout from.
pub struct Launch {
    pub needs: BTreeMap<PathBuf, PathNeeds>,
    /// The files that its allows matched.
    pub matches: Vec<PathMatch>,
    pub private_directories: Vec<PathBuf>,
    pub landlock_abi: u32,
}

/// What the launch has left to the broker.
pub struct Brokering<'a> {
    /// The calls that the seccomp filter hands to it.
    pub scope: Scope,
    pub regions: &'a Regions,
    /// The paths that the command opens for writing without it.
    pub direct_writes: &'a [PathBuf],
}

/// A view under new rules, which the broker has yet to be given.
pub struct Replacement {
    pub view: View,
    /// Warnings for the user.
    pub notices: Vec<String>,
}

/// Why new file rules cannot be put in force. Each `rule` is a `file:line`.
#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    #[error("{rule} adds or changes a rule on files, and {why}, so it takes a restart")]
    Added { rule: String, why: Obstacle },
    #[error("a rule on files is gone or has changed, which was at {rule}, and {why}, so it takes a restart")]
    Removed { rule: String, why: Obstacle },
    #[error(
        "{file} would have to become read-only, as a file of the policy, and {why}, so it takes a restart"
    )]
    Control { file: String, why: Obstacle },
    #[error("the rules on files have changed, and {0}, so it takes a restart")]
    Unattributed(Obstacle),
    #[error("{rule}: {reason}")]
    Unenforced { rule: String, reason: String },
    #[error(transparent)]
    Unresolved(#[from] Error),
}

/// What keeps a change from a running sandbox. Each path is spelt as in a policy.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("the launch's mounts and Landlock do not permit `{} {path}`", actions(*.access))]
    NotGranted { path: String, access: Access },
    #[error("the broker would not take back `{} {path}`, which the launch granted", actions(*.access))]
    StillGranted { path: String, access: Access },
    #[error("what the sandbox has at {0} is fixed at the launch")]
    Fixed(String),
    #[error("the broker was launched without watching {0}")]
    NotBrokered(&'static str),
    #[error("`apply` judges a copy-on-write layer by the launch's rules, which may be less strict")]
    Layered,
    #[error("on this host, which has no seccomp listener, mounts hold every such rule")]
    NoBroker,
}

fn actions(access: Access) -> String {
    Vec::from(access).join(", ")
}

impl From<IoFault> for ReloadError {
    fn from(fault: IoFault) -> Self {
        Self::Unresolved(fault.into())
    }
}

impl Views {
    /// Returns the current view with the origins of `texts`, if they differ from its rules in nothing else.
    pub fn relabelled(&self, texts: &[(Author, FileRule)]) -> Option<View> {
        let current = self.current();
        let rules = current.rules.all();
        let pairs = || rules.iter().zip(texts);
        let is_the_same = rules.len() == texts.len()
            && pairs()
                .all(|(rule, (author, text))| rule.author == *author && rule.text.means_the_same_as(text));
        let mut view = is_the_same.then(|| View::clone(&current))?;
        if pairs().any(|(rule, (_, text))| rule.text.origin != text.origin) {
            view.rules.relabel(texts.iter().map(|(_, text)| text.origin.clone()));
        }
        Some(view)
    }

    /// Returns the view under `texts`, which has the shim's own rules too. It changes nothing on the disk.
    pub fn replacement(
        &self,
        texts: Vec<(Author, FileRule)>,
        brokering: &Brokering<'_>,
    ) -> Result<Replacement, ReloadError> {
        let (launch, current) = (self.launch(), self.current());
        let files =
            Files { rules: texts.iter().map(|(_, text)| text.clone()).collect(), directories: Vec::new() };
        let survey = survey_grants(launch, &files)?;
        let ignores_case = launch.rules.matcher().targets.ignores_case();
        let mut rules = Rules::new(texts, &launch.places, &survey.granted, ignores_case)?;
        rules.generation = current.rules.generation + 1;
        let found = walk_rules(&rules, &launch.reach, true)?;
        rules.add_aliases(current.rules.known_aliases().iter().cloned());
        rules.add_aliases(found.aliases.into_iter().filter(|alias| !alias.real.starts_with("/proc")));

        let comparison = Comparison { launch, rules: &rules, survey: &survey };
        comparison.check_enforced()?;
        comparison.check_layout()?;
        comparison.check_missing_grants()?;
        comparison.check_brokering(brokering)?;

        let mut view = launch.clone();
        view.rules = rules;
        let mut notices = survey.notices;
        notices.extend(view.hidden_tracked_files()?);
        notices.extend(git_notices(launch, &view));
        Ok(Replacement { view, notices })
    }
}

/// Returns the launch's survey, with the grants of `files` in place of its own.
fn survey_grants<'a>(view: &'a View, files: &'a Files) -> Result<Survey<'a>, Error> {
    let launched_as = |rule: &FileRule| {
        view.rules.all().iter().find(|Rule { text, .. }| {
            (text.effect, &text.paths) == (rule.effect, &rule.paths)
                && (text.access == Access::SOCKET) == (rule.access == Access::SOCKET)
        })
    };
    let mut survey = Survey::new(&view.places, files);
    let mut matches = survey.match_grants(|rule| launched_as(rule).is_none())?;
    for (id, rule) in files.rules.iter().enumerate() {
        let Some(launched) = launched_as(rule) else { continue };
        let own = view.launch.matches.iter().filter(|found| found.rule == launched.id);
        matches.extend(own.map(|found| PathMatch { rule: id, ..found.clone() }));
    }
    survey.needs = view.launch.needs.clone();
    for needs in survey.needs.values_mut() {
        needs.grants.clear();
    }
    survey.granted.private_directories.clone_from(&view.launch.private_directories);
    survey.record_grants(matches)?;
    Ok(survey)
}

/// Returns a warning for each of git's settings that the launch made to suit its own rules.
fn git_notices(launch: &View, new: &View) -> Vec<String> {
    let mut notices = Vec::new();
    let hiding = |view: &View| {
        let patterns = |rule: &Rule| (rule.text.paths.clone(), rule.text.except.clone());
        let denies = view.hiding_rules().into_iter().filter(|rule| rule.text.effect == Effect::Deny);
        Vec::from_iter(denies.map(patterns))
    };
    if hiding(launch) != hiding(new) {
        notices.push(
            "until a restart, git inside ignores the files that were hidden at the launch, and only those"
                .to_owned(),
        );
    }
    let judges_content = |view: &View| view.rules.all().iter().any(|rule| rule.text.if_harmful);
    if judges_content(new) && !judges_content(launch) {
        notices.push("until a restart, the `exec` steps of a rebase do not run inside either".to_owned());
    }
    notices
}

/// The launch's rules beside the new ones.
struct Comparison<'a> {
    launch: &'a View,
    rules: &'a Rules,
    survey: &'a Survey<'a>,
}

impl Comparison<'_> {
    /// Fails for a new rule that no launch could hold.
    fn check_enforced(&self) -> Result<(), ReloadError> {
        for unenforced in &self.survey.unenforced {
            let mut named = self.rules.all().iter().filter(|rule| rule.text.origin == unenforced.origin);
            if named.any(|rule| !has_rule(&self.launch.rules, rule)) {
                let (rule, reason) = (unenforced.origin.rule.clone(), unenforced.reason.clone());
                return Err(ReloadError::Unenforced { rule, reason });
            }
        }
        Ok(())
    }

    /// Fails unless the launch's mounts and Landlock, narrowed by the broker, give what a new launch would.
    fn check_layout(&self) -> Result<(), ReloadError> {
        let Launch { needs, landlock_abi, .. } = &*self.launch.launch;
        let lay_out = |rules, needs| {
            LayoutBuilder { rules, landlock_abi: *landlock_abi, layout: Layout::default() }.build(needs)
        };
        let (old, new) = (lay_out(&self.launch.rules, needs), lay_out(self.rules, &self.survey.needs));
        // The rights of both layouts change only at these paths.
        for (path, needs) in &self.survey.needs {
            let compared = if needs.kind == Some(FileType::Socket) { Access::SOCKET } else { Access::FILE };
            let (had, wanted) = (old.access.at(path) & compared, new.access.at(path) & compared);
            self.check_granted(path, wanted, None)?;
            // The broker leaves sockets, devices and /proc to the kernel.
            let is_the_kernels =
                compared == Access::SOCKET || path.starts_with("/dev") || path.starts_with("/proc");
            let access =
                had - wanted - if is_the_kernels { Access::empty() } else { self.taken_beneath(path) };
            if !access.is_empty() {
                return Err(self.refusal(
                    path,
                    access,
                    Obstacle::StillGranted { path: self.spell(path), access },
                ));
            }
        }
        let [old, new] = [&old, &new].map(|layout| own_files(&layout.steps));
        match old.keys().chain(new.keys()).find(|path| old.get(*path) != new.get(*path)) {
            Some(path) => Err(self.refusal(path, Access::all(), Obstacle::Fixed(self.spell(path)))),
            None => Ok(()),
        }
    }

    /// Fails for a new grant of a file that does not exist, and that the sandbox could not use if it did.
    fn check_missing_grants(&self) -> Result<(), ReloadError> {
        for rule in self.rules.all().iter().filter(|rule| rule.text.effect == Effect::Allow) {
            let was_granted = |pattern: &_| {
                self.launch.rules.all().iter().any(|Rule { text, .. }| {
                    text.effect == Effect::Allow
                        && text.access.contains(rule.text.access)
                        && text.paths.contains(pattern)
                })
            };
            let patterns = rule.text.paths.iter().filter(|pattern| !was_granted(pattern));
            for path in patterns.flat_map(|pattern| self.launch.places.literal(pattern, Effect::Allow)) {
                let found = try_resolve(&path)?;
                if found.kind.is_none() {
                    self.check_granted(&found.path, rule.text.access, Some(rule))?;
                }
            }
        }
        Ok(())
    }

    /// Fails unless the launch granted all of `wanted` that the new rules leave at `path`.
    fn check_granted(&self, path: &Path, wanted: Access, rule: Option<&Rule>) -> Result<(), ReloadError> {
        let access = wanted - self.launch.kernel_access(path);
        let access = if access.is_empty() { access } else { access - self.taken_beneath(path) };
        if access.is_empty() {
            return Ok(());
        }
        let why = Obstacle::NotGranted { path: self.spell(path), access };
        Err(match rule {
            Some(rule) => self.blame(rule, why),
            None => self.refusal(path, access, why),
        })
    }

    /// Fails for a rule that concerns calls which never reach the broker.
    fn check_brokering(&self, brokering: &Brokering<'_>) -> Result<(), ReloadError> {
        if let Some((rule, calls)) = self.rules.first_beyond(brokering.scope, brokering.regions) {
            return Err(self.blame(rule, Obstacle::NotBrokered(calls)));
        }
        for path in brokering.direct_writes {
            let position = self.rules.position(path);
            if let Some(rule) = self.rules.covering(&position).chain(self.rules.ahead(&position)).next() {
                return Err(self.blame(rule, Obstacle::Fixed(self.spell(path))));
            }
            if self.rules.leads_to_an_alias(&position) {
                return Err(ReloadError::Unattributed(Obstacle::Fixed(self.spell(path))));
            }
        }
        Ok(())
    }

    /// Returns the actions that the new rules deny at `path` and everywhere beneath it, whatever is written.
    fn taken_beneath(&self, path: &Path) -> Access {
        let position = self.rules.position(path);
        let is_taken = |one: &Access| {
            self.rules.denials_at(&position, path, *one).iter().any(|denial| {
                let rule = denial.rule;
                rule.is_absolute()
                    && rule.text.instead.is_none()
                    && self.rules.covers_all_beneath(&position, rule)
            })
        };
        Access::FILE.iter().filter(is_taken).collect()
    }

    /// Names a rule that bears on `access` at `path`, and that only the new policy or only the launch has.
    fn refusal(&self, path: &Path, access: Access, why: Obstacle) -> ReloadError {
        let (old, new) = (&self.launch.rules, self.rules);
        let bearing = |rules: &Rules, matches: &[PathMatch], other: &Rules| {
            let reaches = |found: &&PathMatch| {
                path.starts_with(&found.path) || found.links.iter().any(|link| link.at == path)
            };
            let position = rules.position(path);
            // The innermost grant is the likeliest cause.
            let mut grants = Vec::from_iter(matches.iter().filter(reaches));
            grants.sort_by_key(|found| std::cmp::Reverse(&found.path));
            let grants = grants.into_iter().filter_map(|found| rules.all().get(found.rule));
            let mut all = rules.covering(&position).chain(grants);
            all.find(|rule| rule.text.access.intersects(access) && !has_rule(other, rule)).cloned()
        };
        match (bearing(new, &self.survey.matches, old), bearing(old, &self.launch.launch.matches, new)) {
            (Some(rule), _) => self.blame(&rule, why),
            (None, Some(rule)) => ReloadError::Removed { rule: rule.text.origin.rule, why },
            (None, None) => ReloadError::Unattributed(why),
        }
    }

    fn blame(&self, rule: &Rule, why: Obstacle) -> ReloadError {
        match (rule.author, rule.text.paths.first()) {
            (Author::Controls, Some(file)) => ReloadError::Control { file: file.to_string(), why },
            _ => ReloadError::Added { rule: rule.text.origin.rule.clone(), why },
        }
    }

    fn spell(&self, path: &Path) -> String {
        self.launch.places.spell(path)
    }
}

fn has_rule(rules: &Rules, rule: &Rule) -> bool {
    rules.all().iter().any(|other| other.text.means_the_same_as(&rule.text))
}

/// Returns the directories, files and links that `steps` make for the sandbox. The broker applies no rule to
/// those.
fn own_files(steps: &[MountStep]) -> BTreeMap<&Path, &MountKind> {
    let is_own = |step: &&MountStep| {
        matches!(step.what, MountKind::Private { .. } | MountKind::File(_) | MountKind::Link(_))
    };
    steps.iter().filter(is_own).map(|step| (step.path.as_path(), &step.what)).collect()
}
