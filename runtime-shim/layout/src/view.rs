//! What the sandbox sees of the host's files, and what to tell the user about it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aee_confine::{Step, What};
use aee_plan::{Access, Anchor, Effect, FileRule, Files, Origin};

use crate::git::{EXCLUDES, Session};
use crate::links::resolve;
use crate::mount_points::MountPoints;
use crate::places::Places;
use crate::state::State;
use crate::tree::Rights;

/// Paths named in the notices of one kind.
const MAX_NAMED: usize = 5;

pub struct View {
    pub places: Places,
    pub state: State,
    pub(crate) access: Rights,
    /// The rule behind each path that a mount restricts.
    causes: BTreeMap<PathBuf, Origin>,
    /// The allows that restrict something by an `except`.
    excepting: BTreeSet<String>,
    uses_agent: bool,
    links: BTreeSet<PathBuf>,
    git: Session,
    launched: SystemTime,
    _mount_points: MountPoints,
}

/// The paths that a mask covers, with or without exceptions showing through.
fn masks(steps: &[Step]) -> Vec<&Path> {
    let masks = steps.iter().filter(|step| matches!(step.what, What::Mask | What::Frame { listable: false }));
    masks.map(|step| step.path.as_path()).collect()
}

impl View {
    pub(crate) fn new(
        places: Places,
        state: State,
        mount_points: MountPoints,
        access: Rights,
        steps: &[Step],
        causes: BTreeMap<PathBuf, Origin>,
        rules: &[FileRule],
    ) -> Self {
        let excepting = rules.iter().filter(|rule| rule.effect == Effect::Allow && !rule.except.is_empty());
        Self {
            git: Session::open(&places),
            places,
            state,
            access,
            causes,
            excepting: excepting.map(|rule| rule.origin.rule.clone()).collect(),
            uses_agent: rules.iter().any(|rule| rule.origin.rule.starts_with("std.agent:")),
            links: steps
                .iter()
                .filter(|step| matches!(step.what, What::Link(_)))
                .map(|step| step.path.clone())
                .collect(),
            launched: SystemTime::now(),
            _mount_points: mount_points,
        }
    }

    /// What the sandbox may do with the host's file at `real`, a path with no link in it.
    pub fn access(&self, real: &Path) -> Access {
        self.access.at(real)
    }

    /// Whether the link at `path` exists inside.
    pub fn shows_link(&self, path: &Path) -> bool {
        self.access(path).has(Access::READ) || self.links.contains(path)
    }

    /// The rule that takes a right away at `real`.
    pub fn cause(&self, real: &Path) -> Option<&Origin> {
        real.ancestors().find_map(|above| self.causes.get(above))
    }

    /// What to add to the policy so that the rule at `origin` spares `path` from `action`.
    pub fn exception(&self, origin: &Origin, action: &str, path: &Path) -> String {
        let path = self.places.spell(path);
        match origin.rule.split_once(':') {
            _ if self.excepting.contains(&origin.rule) => {
                format!("an `except` leaves it out; to allow it, add: allow {action} {path}")
            }
            // There the exception takes the path out of the workspace's grant as well.
            Some(("std.protect", _)) if self.uses_agent => {
                format!("to allow it, write: use std.agent except {path} and add: allow write, exec {path}")
            }
            Some(("std.protect", _)) => format!("to allow it, write: use std.protect except {path}"),
            Some(_) => format!("to allow it, add to that rule: except {path}"),
            None => "keep it outside the workspace instead".to_owned(),
        }
    }

    /// Says which rule denies writing `path`, if one does.
    pub fn write_denial(&self, path: &Path) -> Option<String> {
        let origin = self.cause(path).filter(|_| !self.access(path).has(Access::WRITE))?;
        Some(format!(
            "write {} is denied by {origin}; {}",
            self.places.spell(path),
            self.exception(origin, "write", path)
        ))
    }

    /// Notices about what git was kept from doing.
    pub fn git_aftermath(&self, moved: &BTreeSet<PathBuf>) -> Vec<String> {
        let restricted: Vec<_> = self.causes.keys().chain(moved).map(PathBuf::as_path).collect();
        let blocked = self.git.blocked(&self.places.workspace, &restricted);
        // A file that did change was changed by the host.
        let unchanged = |path: &&PathBuf| {
            !path.metadata().and_then(|found| found.modified()).is_ok_and(|time| time > self.launched)
        };
        let notice = |path: &PathBuf| {
            if !path.ancestors().any(|above| moved.contains(above)) {
                return self
                    .write_denial(path)
                    .map(|denial| format!("git could not change a file: {denial}"));
            }
            let spelt = self.places.spell(path);
            Some(format!(
                "git tracks {spelt}, and since it was moved aside takes it for deleted; review it and restore it outside the sandbox"
            ))
        };
        blocked.iter().filter(unchanged).filter_map(notice).take(MAX_NAMED).collect()
    }

    /// What will not work as the policy's author may expect.
    pub(crate) fn warnings(&self, files: &Files, steps: &[Step]) -> Vec<String> {
        let allows: Vec<_> = files.rules.iter().filter(|rule| rule.effect == Effect::Allow).collect();
        let mut warnings = Vec::new();
        if allows.iter().flat_map(|rule| &rule.paths).any(|path| path.anchor == Anchor::Repository) {
            warnings.extend(self.missing_repository());
        }
        warnings.extend(self.hidden_tracked_files(steps));
        warnings.extend(self.missing_write_grants(&allows).take(MAX_NAMED));
        let lone = steps
            .iter()
            .filter(|step| matches!(step.what, What::Host { read_only: false, .. }) && step.path.is_file());
        warnings.extend(lone.take(MAX_NAMED).map(|step| {
            let (file, directory) = (self.places.spell(&step.path), self.places.spell(step.path.parent().unwrap_or(&step.path)));
            format!("{file} can be written in place, but a save by rename will fail; for that, grant all of {directory}")
        }));
        let someone_elses =
            self.places.workspace.metadata().is_ok_and(|found| found.uid() != 0 && found.mode() & 0o002 == 0);
        if rustix::process::geteuid().is_root()
            && someone_elses
            && self.access(&self.places.workspace).has(Access::WRITE)
        {
            warnings.push("the workspace is another user's, and inside root cannot override permissions; run the shim as its owner".to_owned());
        }
        warnings
    }

    fn missing_repository(&self) -> Option<String> {
        let Places { workspace, home, repository, .. } = &self.places;
        if !repository.belongs {
            let named = self.places.spell(repository.directories().last()?);
            return Some(format!(
                "\"./.git\" leads to {named}, which does not lead back, so it is not granted; if it is yours, add: allow write {named}"
            ));
        }
        let top = workspace
            .ancestors()
            .take_while(|above| !home.starts_with(above))
            .find(|above| above.join(".git").exists())?;
        (top != workspace).then(|| {
            format!(
                "the repository above the workspace is not granted; for git, pass --workspace {}",
                top.display()
            )
        })
    }

    fn hidden_tracked_files(&self, steps: &[Step]) -> Vec<String> {
        let tracked = self.git.tracked(&self.places.workspace, &masks(steps));
        let hidden: Vec<_> =
            tracked.iter().filter(|path| !self.access(path).has(Access::READ) && path.exists()).collect();
        let warning = |path: &&PathBuf| {
            let origin = self.cause(path)?;
            let (spelt, exception) = (self.places.spell(path), self.exception(origin, "read", path));
            Some(format!(
                "{spelt} is tracked by git but hidden by {origin}: `git show` still reads it, \
                 and git diff, stash and commit -a will fail; {exception}"
            ))
        };
        let more = (hidden.len() > MAX_NAMED)
            .then(|| format!("{} more tracked files are hidden", hidden.len() - MAX_NAMED));
        hidden.iter().take(MAX_NAMED).filter_map(warning).chain(more).collect()
    }

    /// Under a private directory, what the command writes at such a path would vanish without an error.
    fn missing_write_grants(&self, allows: &[&FileRule]) -> impl Iterator<Item = String> {
        let own = allows.iter().filter(|rule| rule.watched && !rule.origin.rule.starts_with("std."));
        own.flat_map(move |rule| {
            let named = rule
                .paths
                .iter()
                .filter(|path| path.anchor != Anchor::Repository)
                .flat_map(|path| self.places.literal(path, Effect::Allow));
            let missing = named.filter(|path| {
                !path.exists() && !self.access(resolve(path).path.parent().unwrap_or(path)).has(Access::WRITE)
            });
            missing.map(|path| {
                format!(
                    "{}: {} does not exist, so nothing can be kept there; create it first",
                    rule.origin.rule,
                    self.places.spell(&path)
                )
            })
        })
    }

    /// Adds the excludes file and the settings that keep git working.
    pub(crate) fn fit_git(&self, steps: &mut Vec<Step>, environment: &mut BTreeMap<OsString, OsString>) {
        let mut masks = masks(steps);
        masks.retain(|mask| mask.starts_with(&self.places.workspace));
        let excludes = (!masks.is_empty())
            .then(|| Session::excludes(&self.places, &masks, |path| self.access(path).has(Access::READ)));
        let config = self.places.repository.directories().last().map(|gitdir| gitdir.join("config"));
        let read_only = config.is_some_and(|config| self.causes.contains_key(&config));
        Session::configure(&self.places, read_only, excludes.is_some(), environment);
        if let Some(bytes) = excludes {
            let at = steps.partition_point(|step| step.path.as_path() < Path::new(EXCLUDES));
            steps.insert(
                at,
                Step { path: EXCLUDES.into(), what: What::File(bytes), grant: Access::READ, create: true },
            );
        }
    }
}
