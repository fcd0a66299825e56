//! Finds what has appeared where writing is denied.
//!
//! A mount can only cover a file that exists, and a placeholder would litter the
//! user's tree. So a missing path is watched: the supervisor tells the guard what
//! changed, and moves aside what it names.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aee_plan::{Access, Effect, FileRule, Origin};
use rustix::fs::FileType;

use crate::git::{Submodules, Unfinished};
use crate::patterns::{Patterns, RuleId};
use crate::places::Places;
use crate::state::make_readable;
use crate::tree::Rights;
use crate::walk::{Change, Directories, Found, Mark, Visit, Walker};

/// Directories watched for new files. Past this, they are looked at when the command ends.
const MAX_WATCHED: usize = 1024;
/// An editor or `git checkout` on the host removes a file and writes it again within this time.
const SAVE_TIME: Duration = Duration::from_secs(2);

pub struct Breach {
    pub path: PathBuf,
    pub origin: Origin,
    /// What to do, where no `except` on the path would help.
    pub advice: Option<&'static str>,
}

pub struct Guard {
    walker: Walker,
    grants: Patterns,
    rules: Arc<[FileRule]>,
    access: Rights,
    workspace: PathBuf,
    gitdir: PathBuf,
    /// The matches at launch, which are held by mounts, each with the time that the host removed it.
    held: HashMap<PathBuf, Option<Instant>>,
    /// The directories that could not be read at launch, which are not the sandbox's doing.
    sealed: HashSet<PathBuf>,
    watched: HashMap<PathBuf, Vec<Visit>>,
    /// The hook directories of new repositories that were harmless when last read.
    tolerated: HashMap<PathBuf, RuleId>,
    /// With the rule that protects the repository's hooks, which is taken to cover this too.
    unfinished: Option<(Unfinished, Origin)>,
    /// The checkouts whose configuration is protected, and their submodules at launch.
    checkouts: (Vec<PathBuf>, Submodules),
    /// Settings that came with a new directory, and that `std.protect` leaves to be reviewed.
    pub left: BTreeSet<PathBuf>,
    /// Unfinished work of the repository's other checkouts that gained a command, which may be the user's own.
    pub elsewhere: Vec<PathBuf>,
    /// The directories that the last sweep could not read, and that cannot be moved aside, such as the workspace.
    pub unseen: BTreeSet<PathBuf>,
}

impl Guard {
    pub(crate) fn new(
        mut walker: Walker,
        grants: Patterns,
        rules: Arc<[FileRule]>,
        access: Rights,
        places: &Places,
        launch: Found,
    ) -> Self {
        for (role, rule) in walker.roles.iter_mut().zip(&*rules) {
            role.bears_on = if rule.watched { Access::WRITE } else { Access::NONE };
        }
        walker.at_launch = Some(Directories::of(&launch.visits));
        let matches = launch.marks.iter().filter(|mark| mark.change != Change::Leave);
        let held =
            matches.map(|mark| &mark.path).chain(&launch.links).map(|path| (path.clone(), None)).collect();
        let sealed = launch.marks.iter().filter(|mark| mark.change == Change::Unreadable);
        let sealed = sealed.map(|mark| mark.path.clone()).collect();
        let (watched, tolerated, unfinished, checkouts, left, elsewhere, unseen) = Default::default();
        let workspace = places.workspace.clone();
        let gitdir = places.repository.directories().first().cloned().unwrap_or_default();
        let mut guard = Self {
            walker,
            grants,
            rules,
            access,
            workspace,
            gitdir,
            held,
            sealed,
            watched,
            tolerated,
            unfinished,
            checkouts,
            left,
            elsewhere,
            unseen,
        };
        let mut writable = places.repository.directories().to_vec();
        writable.retain(|gitdir| guard.could_write(&gitdir.join("hooks")));
        let hooks = writable.iter().flat_map(|gitdir| guard.protecting(&gitdir.join("hooks")));
        let origin =
            hooks.map(|rule| rule.origin.clone()).find(|origin| origin.rule.starts_with("std.protect:"));
        guard.unfinished = origin.map(|origin| {
            let because = Some("git would run a command that it names, on continuing".to_owned());
            (Unfinished::note(writable), Origin { because, ..origin })
        });
        let nested = guard.held.keys().filter(|path| path.ends_with(".git")).filter_map(|path| path.parent());
        let all: BTreeSet<_> = nested.chain([guard.workspace.as_path()]).collect();
        let protected = all.into_iter().filter(|checkout| guard.protects(&checkout.join(".git/config")));
        let protected: Vec<_> = protected.map(Path::to_owned).collect();
        let submodules = Submodules::of(&protected);
        guard.checkouts = (protected, submodules);
        let mut visits = launch.visits;
        visits.retain(|visit| guard.walker.is_live(visit) && guard.access.at(&visit.path).has(Access::WRITE));
        visits.sort_by_key(|visit| !visit.aimed);
        // Half is left for the directories that the command makes.
        for visit in visits.into_iter().take(MAX_WATCHED / 2) {
            guard.watched.entry(visit.path.clone()).or_default().push(visit);
        }
        guard
    }

    pub fn directories(&self) -> impl Iterator<Item = &Path> {
        self.watched.keys().map(PathBuf::as_path)
    }

    /// `path` was deleted or renamed.
    pub fn removed(&mut self, path: &Path, is_directory: bool) {
        let now = Some(Instant::now());
        if is_directory {
            self.watched.retain(|watched, _| !watched.starts_with(path));
            self.held
                .iter_mut()
                .filter(|(held, _)| held.starts_with(path))
                .for_each(|(_, removed)| *removed = now);
        } else if let Some(removed) = self.held.get_mut(path) {
            *removed = now;
        }
    }

    /// `name` in `directory` was made or changed. `watch` is called for each further directory to
    /// watch, before it is read, so that nothing falls between the two.
    pub fn changed(&mut self, directory: &Path, name: &OsStr, watch: &mut dyn FnMut(&Path)) -> Vec<Breach> {
        let mut found = Found::default();
        for parent in self.watched.get(directory).into_iter().flatten() {
            // What cannot be looked at now is found by the last sweep.
            let _ = self.walker.look_up(parent, name, &mut found);
        }
        while let Some(next) = found.visits.pop().filter(|_| self.watched.len() < MAX_WATCHED) {
            let known = self.watched.entry(next.path.clone()).or_default();
            if !known.iter().any(|other| other.same_as(&next)) {
                watch(&next.path);
                self.walker.list(&next, &mut found);
                known.push(next);
            }
        }
        let mut marks = found.marks;
        marks.retain(|mark| mark.change == Change::Enter && !may_wait(mark));
        let again = self.tolerated.remove(directory).map(|rule| Mark::at(directory, rule));
        self.judge(again.into_iter().chain(marks).collect())
    }

    /// Looks at everything again. `last` means that the sandbox is gone and nothing may be left for later.
    pub fn sweep(&mut self, last: bool) -> Vec<Breach> {
        let mut is_first = true;
        loop {
            let mut marks = self.walker.walk().marks;
            // The sandbox may have taken away our permission to look.
            let hidden: Vec<_> = marks.iter().filter(|mark| last && self.was_hidden(mark)).collect();
            let fixed = hidden
                .iter()
                .filter(|mark| !self.could_write(&mark.path) || self.held.contains_key(&mark.path));
            self.unseen = fixed.map(|mark| mark.path.clone()).collect();
            let hidden: HashSet<_> = hidden.into_iter().map(|mark| &mark.path).collect();
            // An error that passes must not cost the user a directory.
            let retries = std::mem::take(&mut is_first) && !hidden.is_empty();
            if hidden.into_iter().filter(|path| make_readable(path).unwrap_or(false)).count() == 0 && !retries
            {
                marks.retain(|mark| match mark.change {
                    Change::Enter => last || !may_wait(mark),
                    Change::Unreadable => last && is_ours(&mark.path),
                    Change::Leave | Change::Open => false,
                });
                let mut breaches = self.judge(marks);
                if let Some((unfinished, origin)) = self.unfinished.as_ref().filter(|_| last) {
                    let advice = Some("review it and move it back, or run `git rebase --abort`");
                    let (own, others): (Vec<_>, _) = unfinished
                        .planted()
                        .into_iter()
                        .partition(|path| Unfinished::is_own(path, &self.gitdir));
                    breaches.extend(own.into_iter().map(|path| Breach {
                        path,
                        origin: origin.clone(),
                        advice,
                    }));
                    self.elsewhere = others;
                }
                return breaches;
            }
        }
    }

    /// Call when the sandbox is gone. The `.git` of each new submodule that no rule protects, and each index that could hide one.
    pub fn strays(&self) -> Submodules {
        let (checkouts, before) = &self.checkouts;
        let mut now = Submodules::of(checkouts);
        let closed = now.closed.difference(&before.closed).flat_map(|checkout| checkout.ancestors());
        // In order, so each is opened before those under it.
        let closed: BTreeSet<_> = closed.filter(|directory| self.could_write(directory)).collect();
        if closed.into_iter().filter(|directory| make_readable(directory).unwrap_or(false)).count() > 0 {
            now = Submodules::of(checkouts);
        }
        now.found.retain(|dot_git| {
            !before.found.contains(dot_git)
                && self.could_write(dot_git)
                && !self.protects(&dot_git.join("config"))
        });
        now.unreadable.retain(|index| !before.unreadable.contains(index) && self.could_write(index));
        now
    }

    /// Whether a file that appeared at `path` would be noticed.
    fn protects(&self, path: &Path) -> bool {
        !self.protecting(path).is_empty()
    }

    fn protecting(&self, path: &Path) -> Vec<&FileRule> {
        let excepted = self.walker.excepts.covering(path);
        let covering = self.walker.targets.covering(path).into_iter().filter(|rule| !excepted.contains(rule));
        covering
            .filter_map(|rule| self.rules.get(rule))
            .filter(|rule| rule.watched && rule.effect == Effect::Deny)
            .collect()
    }

    /// Leaves `path` alone from now on.
    pub fn accept(&mut self, path: PathBuf) {
        if self.could_write(&path) {
            self.held.insert(path, None);
        }
    }

    fn judge(&mut self, mut marks: Vec<Mark>) -> Vec<Breach> {
        marks.sort_by(|a, b| a.path.cmp(&b.path));
        let mut breaches = BTreeMap::<PathBuf, Origin>::new();
        for mark in &marks {
            let Some(rule) = self.rules.get(mark.rule) else { continue };
            match self.held.get_mut(&mark.path) {
                Some(Some(removed)) if removed.elapsed() > SAVE_TIME => drop(self.held.remove(&mark.path)),
                Some(removed) => *removed = None,
                None => {}
            }
            // Behind a link that the sandbox made, the link is the culprit: what it leads to may be the user's.
            let planted = mark
                .route
                .links()
                .iter()
                .find(|link| !self.held.contains_key(&link.at) && self.could_write(&link.at));
            let built_in = rule.origin.rule.starts_with("std.protect:");
            let path = match planted {
                _ if built_in && may_wait(mark) && mark.change == Change::Enter => {
                    self.left.insert(planted.map_or(&mark.path, |link| &link.at).clone());
                    continue;
                }
                Some(link) => &link.at,
                None if !self.is_new(mark) => continue,
                None if built_in && self.is_inert(&mark.path) => {
                    self.tolerated.extend(mark.kind.is_dir().then(|| (mark.path.clone(), mark.rule)));
                    continue;
                }
                None => &mark.path,
            };
            if !path.ancestors().any(|above| breaches.contains_key(above)) {
                breaches.insert(path.clone(), rule.origin.clone());
            }
        }
        breaches.into_iter().map(|(path, origin)| Breach { path, origin, advice: None }).collect()
    }

    /// The sandbox can change the mode of a grant's own top too, though it cannot replace it.
    fn was_hidden(&self, Mark { path, change, .. }: &Mark) -> bool {
        *change == Change::Unreadable
            && !self.sealed.contains(path)
            && (self.could_write(path) || self.access.at(path).has(Access::WRITE))
    }

    /// Whether the sandbox could have made this match, and no rule lets it.
    fn is_new(&self, mark: &Mark) -> bool {
        let denied = self.rules.get(mark.rule).is_some_and(|rule| rule.effect == Effect::Deny);
        self.could_write(&mark.path)
            && !self.held.contains_key(&mark.path)
            && (denied || !self.is_granted(&mark.path))
    }

    /// An allow's exception forbids nothing where another allow covers the path.
    fn is_granted(&self, path: &Path) -> bool {
        let excepted = self.walker.targets.covering(path);
        let writes = |rule: &RuleId| self.rules.get(*rule).is_some_and(|rule| rule.access.has(Access::WRITE));
        self.grants.covering(path).iter().any(|rule| writes(rule) && !excepted.contains(rule))
    }

    fn could_write(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| self.access.at(parent).has(Access::WRITE))
    }

    /// Only in a git directory made during the run: one that was there has no call for new settings.
    fn is_inert(&self, path: &Path) -> bool {
        let was_there = |name| {
            path.parent().is_some_and(|parent| matches!(self.held.get(&parent.join(name)), Some(None)))
        };
        let fresh = path.ends_with(".git") || !(was_there("config") || was_there("commondir"));
        fresh && crate::git::is_inert(path, &self.workspace, |path| self.protects(path))
    }
}

/// Nothing outside has a new directory open yet, so what is being unpacked there may finish.
fn may_wait(mark: &Mark) -> bool {
    let mut paths = mark.route.links().iter().map(|link| &link.at).chain([&mark.path]);
    mark.unpacking && !paths.any(|path| in_git_directory(path))
}

/// Git may read these at any moment, from an editor or a prompt outside.
pub fn in_git_directory(path: &Path) -> bool {
    path.iter().any(|name| name.as_encoded_bytes().ends_with(b".git"))
}

/// A directory that stays unreadable and is someone else's was not hidden by the sandbox.
fn is_ours(path: &Path) -> bool {
    rustix::fs::lstat(path).ok().is_none_or(|found| found.st_uid == rustix::process::geteuid().as_raw())
}

impl Mark {
    fn at(directory: &Path, rule: RuleId) -> Self {
        Self {
            path: directory.to_owned(),
            kind: FileType::Directory,
            rule,
            change: Change::Enter,
            route: Default::default(),
            unpacking: false,
        }
    }
}
