//! Resolves a plan's file rules against this host, into the steps that `confine` carries out.
//!
//! This is where patterns, links and git's own files are read. It runs outside the
//! sandbox, before it exists, and changes nothing in the user's tree but for an empty
//! directory where a `private` or `cache` has none to cover.

mod git;
mod guard;
mod links;
mod patterns;
mod places;
mod reach;
mod state;
mod survey;
mod system;
mod tree;
mod walk;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use aee_confine::{SOCKET_ABI, Step, What};
use aee_plan::{Access, Anchor, Effect, FileRule, Files, Origin, Pattern, Segment};
use rustix::fs::FileType;

use crate::git::{EXCLUDES, Session};
pub use crate::guard::{Breach, Guard, in_git_directory};
pub use crate::links::resolve;
pub use crate::places::Places;
use crate::state::MountPoints;
pub use crate::state::State;
use crate::survey::Survey;
use crate::tree::{Builder, Layout};

/// Each is a mount, and the kernel allows 100,000 in a namespace, pins included.
const MAX_STEPS: usize = 40_000;
const MAX_NAMED: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{rule}: {link} is a link that a sandbox could have planted, and it leads out to {real}; remove the link, or name {real} in the rule"
    )]
    Link { rule: String, link: String, real: String },
    #[error("{rule}: cannot give the sandbox its own {path}: {reason}")]
    Directory { rule: String, path: String, reason: String },
    #[error(
        "the file rules need {0} mounts, and the limit is {MAX_STEPS}; name whole directories, not the files in them"
    )]
    TooManyMounts(usize),
    #[error("{0} is not valid UTF-8, so it cannot be protected; rename it")]
    Unnamed(String),
}

pub struct Unenforced {
    pub origin: Origin,
    pub reason: String,
}

/// The sandbox's own controls, which it must not reach whatever the policy grants.
#[derive(Default)]
pub struct Controls {
    /// Left readable, since a policy is usually tracked by git.
    pub read_only: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
}

pub struct Resolved {
    pub steps: Vec<Step>,
    pub pins: BTreeMap<PathBuf, Vec<PathBuf>>,
    pub notices: Vec<String>,
    pub unenforced: Vec<Unenforced>,
    pub guard: Guard,
    pub view: View,
}

/// What the sandbox sees of the host's files, for explaining it later.
pub struct View {
    pub places: Places,
    pub state: State,
    access: HashMap<PathBuf, Access>,
    /// The rule behind each path that a mount restricts.
    causes: BTreeMap<PathBuf, Origin>,
    links: BTreeSet<PathBuf>,
    git: Session,
    _mount_points: MountPoints,
}

/// `environment` gains the settings that keep git working.
pub fn resolve_files(
    files: &Files,
    places: Places,
    controls: &Controls,
    landlock_abi: u32,
    environment: &mut BTreeMap<OsString, OsString>,
) -> Result<Resolved, Error> {
    let (state, mut mount_points) = (State::new(&places.workspace, &places.home), MountPoints::default());
    let (events, reach, notices, unenforced) = Default::default();
    let mut survey =
        Survey { places: &places, rules: files.rules.clone(), events, reach, notices, unenforced };
    survey.grants()?;
    survey.directories(&files.directories, &state, &mut mount_points)?;

    // Were these missing, the sandbox could put a link in their place for a later run to follow.
    let stores = [state.caches.clone(), state.aside.clone()];
    stores
        .iter()
        .filter(|store| survey.reach.at(&resolve(store).path).has(Access::WRITE))
        .for_each(|store| drop(state::create(store)));
    survey.rules.push(control(&controls.read_only, Access::WRITE)?);
    survey.rules.push(control(&[&controls.hidden[..], &stores].concat(), Access::FILE)?);
    let (walker, found) = survey.restrictions();

    if landlock_abi < SOCKET_ABI {
        system::host_sockets().iter().for_each(|socket| _ = survey.at(socket, Some(FileType::Socket)));
    }
    survey.at(&places.workspace, Some(FileType::Directory)).supply = Some(What::Directory);
    let Survey { rules, mut events, mut notices, unenforced, .. } = survey;
    system::supply(&mut events, &places.home);
    let Layout { mut steps, pins, writers, access, causes } =
        Builder { rules: &rules, landlock_abi, layout: Layout::default() }.build(&events);
    if steps.len() > MAX_STEPS {
        return Err(Error::TooManyMounts(steps.len()));
    }

    let cause =
        |(step, rule): (usize, usize)| Some((steps.get(step)?.path.clone(), rules.get(rule)?.origin.clone()));
    let causes = causes.into_iter().filter_map(cause).collect();
    let guard = Guard::new(walker, rules, writers, places.workspace.clone(), found);
    let links = steps
        .iter()
        .filter(|step| matches!(step.what, What::Link(_)))
        .map(|step| step.path.clone())
        .collect();
    let view = View {
        git: Session::open(&places),
        places,
        state,
        access,
        causes,
        links,
        _mount_points: mount_points,
    };
    notices.extend(view.warnings(files, &steps));
    view.fit_git(&mut steps, environment);
    let pins = pins.into_iter().map(|(grant, paths)| (grant, paths.into_iter().collect())).collect();
    Ok(Resolved { steps, pins, notices, unenforced, guard, view })
}

fn control(paths: &[PathBuf], access: Access) -> Result<FileRule, Error> {
    let pattern = |path: &PathBuf| {
        let plain = links::without_climbing(path);
        let names = plain.iter().skip(1).map(|name| name.to_str().map(|name| Segment::Name(name.to_owned())));
        let segments =
            names.collect::<Option<_>>().ok_or_else(|| Error::Unnamed(path.display().to_string()))?;
        Ok(Pattern { anchor: Anchor::Root, segments })
    };
    let origin = Origin {
        rule: "aee".to_owned(),
        because: Some("a sandbox cannot reach its own controls".to_owned()),
        ..Origin::default()
    };
    let paths = paths.iter().map(pattern).collect::<Result<_, _>>()?;
    Ok(FileRule {
        origin,
        effect: Effect::Deny,
        access,
        watched: access == Access::WRITE,
        paths,
        except: Vec::new(),
    })
}

/// The paths that a mask covers, with or without exceptions showing through.
fn masks(steps: &[Step]) -> Vec<&Path> {
    steps
        .iter()
        .filter(|step| matches!(step.what, What::Mask | What::Frame { listable: false }))
        .map(|step| step.path.as_path())
        .collect()
}

impl View {
    /// What the sandbox may do with the host's file at `real`, a path with no link in it.
    pub fn access(&self, real: &Path) -> Access {
        real.ancestors().find_map(|above| self.access.get(above)).copied().unwrap_or_default()
    }

    /// Whether the link at `path` exists inside.
    pub fn shows_link(&self, path: &Path) -> bool {
        self.access(path).has(Access::READ) || self.links.contains(path)
    }

    /// The rule that takes a right away at `real`.
    pub fn cause(&self, real: &Path) -> Option<&Origin> {
        real.ancestors().find_map(|above| self.causes.get(above))
    }

    /// What to add to the policy so that the rule at `origin` spares `path`.
    pub fn exception(&self, origin: &Origin, path: &Path) -> String {
        let path = self.places.spell(path);
        match origin.rule.split_once(':') {
            Some((module @ "std.protect", _)) => format!("to allow it, write: use {module} except {path}"),
            Some(_) => format!("to allow it, add to that rule: except {path}"),
            None => "keep it outside the workspace instead".to_owned(),
        }
    }

    /// Notices about what git was kept from doing, and submodules that were added where nothing watches.
    pub fn git_aftermath(&self, guard: &Guard) -> (Vec<String>, Vec<PathBuf>) {
        let restricted: Vec<_> = self.causes.keys().map(PathBuf::as_path).collect();
        let changes = self.git.changes(&self.places.workspace, &restricted);
        let blocked =
            changes.blocked.iter().filter(|path| !self.access(path).has(Access::WRITE)).filter_map(|path| {
                let (origin, spelt) = (self.cause(path)?, self.places.spell(path));
                Some(format!(
                    "git's index changed for {spelt}, but write {spelt} is denied by {origin}; {}",
                    self.exception(origin, path)
                ))
            });
        let guards_git = guard.protects(&self.places.workspace.join(".git/config"));
        let unwatched = changes
            .new_submodules
            .iter()
            .map(|path| path.join(".git"))
            .filter(|gitdir| guards_git && !guard.protects(&gitdir.join("config")));
        (blocked.take(MAX_NAMED).collect(), unwatched.collect())
    }

    fn warnings(&self, files: &Files, steps: &[Step]) -> Vec<String> {
        let (places, mut warnings) = (&self.places, Vec::new());
        let wants_repository = |rule: &FileRule| {
            rule.effect == Effect::Allow && rule.paths.iter().any(|path| path.anchor == Anchor::Repository)
        };
        if let Some(named) = places
            .repository
            .directories()
            .last()
            .filter(|_| !places.repository.belongs && files.rules.iter().any(wants_repository))
        {
            let named = places.spell(named);
            warnings.push(format!("\"./.git\" leads to {named}, which does not lead back, so it is not granted; if it is yours, add: allow write {named}"));
        }
        let tracked = self.git.tracked(&places.workspace, &masks(steps));
        let hidden: Vec<_> =
            tracked.iter().filter(|path| !self.access(path).has(Access::READ) && path.exists()).collect();
        for (path, origin) in hidden.iter().take(MAX_NAMED).filter_map(|path| Some((path, self.cause(path)?)))
        {
            let (spelt, exception) = (places.spell(path), self.exception(origin, path));
            warnings.push(format!("{spelt} is tracked by git but hidden by {origin}, so git diff, stash and commit -a will fail; {exception}"));
        }
        if hidden.len() > MAX_NAMED {
            warnings.push(format!("{} more tracked files are hidden", hidden.len() - MAX_NAMED));
        }
        let lone = steps
            .iter()
            .filter(|step| matches!(step.what, What::Host { read_only: false, .. }) && step.path.is_file());
        for step in lone.take(MAX_NAMED) {
            let (file, directory) =
                (places.spell(&step.path), places.spell(step.path.parent().unwrap_or(&step.path)));
            warnings.push(format!("{file} can be written in place, but a save by rename will fail; for that, add: allow write {directory}"));
        }
        warnings
    }

    fn fit_git(&self, steps: &mut Vec<Step>, environment: &mut BTreeMap<OsString, OsString>) {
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
