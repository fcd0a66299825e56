//! Resolves a plan's file rules against this host, into the mount steps that `confine` carries out and the
//! rules that the broker decides by.
//!
//! This is where patterns, links and git's own files are read. It changes nothing in the user's tree, but for
//! an empty directory where a `private` or `cache` has none to mount on. A file that cannot be examined is
//! never taken for missing: see [`IoFault`].

mod cache_entries;
mod cache_file;
mod git;
mod identity;
mod io_faults;
mod landlock_only;
mod late_steps;
mod layout;
mod links;
pub mod marks;
mod mount_points;
mod outside_programs;
mod path_tree;
mod patterns;
mod places;
mod reach;
mod reload;
mod rights;
mod rules;
mod state;
mod survey;
mod system;
#[cfg(test)]
mod testing;
mod tracked_sources;
mod view;
mod views;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_confine::{MountStep, SOCKET_ABI};
use aee_plan::{Access, Effect, FileRule, Files, Origin, Pattern, Unless};
use rustix::fs::FileType;

use crate::cache_entries::CacheEntries;
pub use crate::cache_file::CacheFile;
pub use crate::git::{
    GitFile, Objection, Remote, SHA1_BYTES, SHA256_BYTES, SettingsHistory, Surroundings, common_directory,
    gitdir_at, guard_rebase_steps, is_sample_hook, object_id_bytes, parse_git_config, remotes, set_for_git,
    staged,
};
pub use crate::identity::{FileFacts, FileId, facts};
pub use crate::io_faults::{IoFault, ok_unless_fault};
pub use crate::landlock_only::{LandlockOnlyRoot, Mount, MountTable, Scratch, landlock_only_root};
pub use crate::late_steps::supply_late;
use crate::layout::{Layout, LayoutBuilder};
pub use crate::links::{resolve, try_resolve};
use crate::mount_points::MountPoints;
pub use crate::outside_programs::{find_installed, find_outside};
pub use crate::places::Places;
use crate::reach::Reach;
use crate::reload::Launch;
pub use crate::reload::{Brokering, Obstacle, ReloadError, Replacement};
pub use crate::rules::{
    Alias, Author, Denial, HeldLabels, Position, Region, Regions, Rule, Rules, RulesUpdate, Scope,
};
pub use crate::state::{
    StoreDirectories, control_directory, create_private, label, open_without_links, state_directory,
};
use crate::survey::Survey;
pub use crate::system::host_sockets;
pub use crate::view::View;
pub use crate::views::Views;
use crate::walk::{Thoroughness, WalkResult, Walker};

/// This stands in place of `file:line` in the rules that keep a sandbox from its own controls.
const CONTROLS: &str = "aee";
/// The reason that is given for whatever cannot be held without the broker.
pub const NO_LISTENER: &str = "the broker cannot run here: there is no seccomp listener to give, as under WSL 2 with mirrored \
    networking or inside another sandbox, or kernel.yama.ptrace_scope is above 1";
/// Each step is a mount, and the kernel allows 100,000 in a namespace.
const MAX_STEPS: usize = 40_000;

/// Why the file rules cannot be held on this host.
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
    #[error(
        "cannot make room in the cache {0} for what is granted under it: {1}; remove what is in the way there"
    )]
    Cache(String, std::io::Error),
    #[error("{0} is not valid UTF-8, so it cannot be protected; rename it")]
    Unnamed(String),
    #[error(transparent)]
    Unseen(#[from] IoFault),
}

/// A rule that this host cannot hold in full, and why.
pub struct Unenforced {
    pub origin: Origin,
    pub reason: String,
}

/// The sandbox's own controls, which it must not reach whatever the policy grants.
#[derive(Default)]
pub struct Controls {
    /// These files cannot be written. They stay readable, since a policy is usually tracked by git.
    pub read_only: Vec<PathBuf>,
    /// These files and directories cannot be used at all.
    pub hidden: Vec<PathBuf>,
    /// The lockfiles, each with the `locked` rule that names it.
    pub lockfiles: Vec<(Origin, PathBuf)>,
    /// The files that the shim puts into the sandbox.
    pub supplied: Vec<Supplied>,
    /// The files that it puts only in the sandbox's own directories. Where the sandbox sees a directory of the
    /// host's instead, one is left out, unless it is also `supplied` as a stand-in.
    pub offered: Vec<(PathBuf, Vec<u8>)>,
    /// The names that network rules spell out. They go to the gateway, whatever the host's `/etc/hosts` says
    /// of them.
    pub gateway_names: BTreeSet<String>,
}

/// A read-only file that the shim makes for the sandbox.
pub struct Supplied {
    /// The path at which the sandbox sees it, with no link in it.
    pub path: PathBuf,
    pub bytes: Arc<Vec<u8>>,
    /// The file replaces the host's, and is supplied only if that one is readable.
    pub stand_in: bool,
}

/// What the kernel offers for holding file rules.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// The Landlock ABI version, which is 0 without Landlock.
    pub landlock_abi: u32,
    /// Whether a seccomp listener can be made. Without one there is no broker.
    pub has_listener: bool,
}

/// The file rules of one launch, resolved against the host.
pub struct ResolvedFiles {
    /// The steps that build the sandbox's root, parents first.
    pub steps: Vec<MountStep>,
    /// The regions that those steps make.
    pub regions: Regions,
    /// Warnings for the user.
    pub notices: Vec<String>,
    pub unenforced: Vec<Unenforced>,
    pub view: View,
}

/// Resolves `files` against the disk. `environment` gains the settings that keep git working.
pub fn resolve_files(
    files: &Files,
    places: Places,
    controls: &Controls,
    Kernel { landlock_abi, has_listener }: Kernel,
    environment: &mut BTreeMap<OsString, OsString>,
) -> Result<ResolvedFiles, Error> {
    places.repository.check()?;
    let state = StoreDirectories::new(&places.workspace, &places.home);
    let mut mount_points = MountPoints::default();
    let mut survey = Survey::new(&places, files);
    survey.resolve_grants()?;
    survey.resolve_directories(&files.directories, &state, &mut mount_points)?;

    let stores = [state.caches.clone(), state.records.clone(), control_directory(&places.home)];
    for store in &stores {
        if survey.reach.at(&try_resolve(store)?.path).contains(Access::WRITE) {
            // If a store were missing, the sandbox could put a link in its place for a later run to follow.
            let _ = state::create_with_parents(store);
        }
    }
    let hidden = [&controls.hidden[..], &stores].concat();
    let compile = |tracked_sources: Vec<FileRule>| {
        let mut texts = with_controls(files, controls, &hidden)?;
        texts.extend(tracked_sources.into_iter().map(|rule| (Author::TrackedSource, rule)));
        let mut rules = Rules::new(texts, &places, &survey.granted, places.ignores_case())?;
        let found = walk_rules(&rules, &survey.reach, has_listener)?;
        rules.add_aliases(found.aliases.iter().filter(|alias| !alias.real.starts_with("/proc")).cloned());
        Ok::<_, Error>((rules, found))
    };
    let compiled = compile(Vec::new())?;
    let (tracked, tracked_notices): (Vec<_>, Vec<_>) =
        tracked_sources::find(&compiled.0, &places)?.into_iter().unzip();
    let (rules, found) = if tracked.is_empty() { compiled } else { compile(tracked)? };
    survey.notices.extend(tracked_notices);
    let is_inside_a_grant =
        |path: &Path| path.parent().is_some_and(|above| survey.reach.at(above) != Access::empty());
    let masked: Vec<_> =
        found.matches.iter().filter(|found| is_inside_a_grant(&found.path)).map(|found| found.rule).collect();
    let masked_stores = hold_by_mounts(&mut survey, &rules, found, has_listener);

    if landlock_abi < SOCKET_ABI {
        for socket in system::host_sockets()? {
            survey.needs_at(&socket, Some(FileType::Socket));
        }
    }
    survey.supply_workspace()?;
    let Survey { mut needs, mut notices, mut unenforced, reach, granted, matches, .. } = survey;
    system::supply(&mut needs, &places.home, controls)?;
    let mut layout = LayoutBuilder { rules: &rules, landlock_abi, layout: Layout::default() }.build(&needs);
    if layout.steps.len() > MAX_STEPS {
        return Err(Error::TooManyMounts(layout.steps.len()));
    }

    let mut steps = std::mem::take(&mut layout.steps);
    mount_points.in_caches =
        CacheEntries::for_steps(&steps).map_err(|(path, error)| match IoFault::within(&error) {
            Some(fault) => Error::Unseen(fault),
            None => Error::Cache(places.spell(&path), error),
        })?;
    // A reload asks only where these files are, and the trust stores among them are large.
    for supply in needs.values_mut().filter_map(|needs| needs.supply.as_mut()) {
        if let aee_confine::MountKind::File(bytes) = supply {
            *bytes = Arc::default();
        }
    }
    let launch = Launch { needs, matches, private_directories: granted.private_directories, landlock_abi };
    let view = View::new(places, (mount_points, launch), (rules, reach, masked_stores), layout, &steps);
    notices.extend(view.warnings(files, &steps)?);
    if files.rules.iter().any(|rule| rule.if_harmful) {
        environment.insert(git::INSIDE_VARIABLE.into(), "1".into());
    }
    view.add_git_excludes(&mut steps, environment)?;
    let regions = Regions::of_mounts(&steps, &view.granted);
    if !has_listener {
        let masked = masked.iter().filter_map(|id| view.rules.all().get(*id));
        let reason = format!("{NO_LISTENER}, so it holds only for files that exist and are not replaced");
        for rule in view.rules.narrowing(&regions).into_iter().chain(masked) {
            unenforced.push(Unenforced { origin: rule.text.origin.clone(), reason: reason.clone() });
        }
    }
    Ok(ResolvedFiles { regions, steps, notices, unenforced, view })
}

/// Finds what the narrowing rules match on the disk. With a broker, only the names that they spell out.
fn walk_rules(rules: &Rules, reach: &Reach, has_listener: bool) -> Result<WalkResult, IoFault> {
    let walker = Walker {
        matcher: rules.matcher(),
        bears_on: rules.all().iter().map(|rule| rule.text.access).collect(),
        reach,
        thoroughness: if has_listener { Thoroughness::SpeltNames } else { Thoroughness::Contents },
        is_skipped: &|path| path.starts_with("/proc"),
    };
    walker.walk().complete()
}

/// Marks the paths at which a mount holds the rules: the stores, and without a broker every match and every
/// exception. Returns the stores.
fn hold_by_mounts(
    survey: &mut Survey<'_>,
    rules: &Rules,
    walked: WalkResult,
    has_listener: bool,
) -> Vec<PathBuf> {
    let mut stores = Vec::new();
    for found in walked.matches {
        // Nobody replaces the directories among the controls, so a mask holds them and no read has to wait.
        let is_store = found.kind.is_dir()
            && rules.all().get(found.rule).is_some_and(|rule| rule.author == Author::Controls);
        // A mount on a directory would take its entries too, which a rule such as that on `.git` leaves free.
        let is_about_its_name = || {
            let any_entry = found.path.join("#");
            found.kind.is_dir()
                && !rules.denials(&any_entry, Access::FILE).iter().any(|denial| denial.rule.id == found.rule)
        };
        if is_store || (!has_listener && !is_about_its_name()) {
            survey.needs_at(&found.path, Some(found.kind)).is_held_by_mount = true;
        }
        if is_store {
            stores.push(found.path);
        }
    }
    if !has_listener {
        for (path, kind) in &walked.exceptions {
            survey.needs_at(path, Some(*kind)).is_held_by_mount = true;
        }
    }
    stores
}

/// Returns each real path that a grant reaches through a link, with the index of its rule.
pub fn through_links(files: &Files, places: &Places) -> Result<Vec<(usize, PathBuf)>, Error> {
    places.repository.check()?;
    let mut survey = Survey::new(places, files);
    survey.resolve_grants().map(|()| survey.granted.through_links)
}

/// Returns the policy's rules, and after them those that keep the sandbox from its controls.
fn with_controls(
    files: &Files,
    controls: &Controls,
    hidden: &[PathBuf],
) -> Result<Vec<(Author, FileRule)>, Error> {
    let mut rules: Vec<_> = files.rules.iter().map(|rule| (Author::Policy, rule.clone())).collect();
    rules.push((Author::Controls, read_only_controls(&controls.read_only)?));
    rules.push((Author::Controls, deny(controls_origin(), Access::FILE | Access::SOCKET, hidden)?));
    for (origin, path) in &controls.lockfiles {
        let because = Some("its lockfile says what a later run may download".to_owned());
        let rule = deny(Origin { because, ..origin.clone() }, Access::WRITE, std::slice::from_ref(path))?;
        rules.push((Author::Lockfile, FileRule { unless: vec![Unless::Committed], ..rule }));
    }
    Ok(rules)
}

/// Returns the rule that keeps a sandbox from changing these controls, which need not exist.
pub fn read_only_controls(paths: &[PathBuf]) -> Result<FileRule, Error> {
    deny(controls_origin(), Access::WRITE, paths)
}

fn controls_origin() -> Origin {
    let because = Some("a sandbox cannot reach its own controls".to_owned());
    Origin { rule: CONTROLS.to_owned(), because, ..Origin::default() }
}

fn deny(origin: Origin, access: Access, paths: &[PathBuf]) -> Result<FileRule, Error> {
    let pattern = |path: &PathBuf| {
        let plain = links::without_dot_dot(path)?;
        plain.to_str().map(Pattern::at).ok_or_else(|| Error::Unnamed(path.display().to_string()))
    };
    Ok(FileRule::new(origin, Effect::Deny, access, paths.iter().map(pattern).collect::<Result<_, Error>>()?))
}
