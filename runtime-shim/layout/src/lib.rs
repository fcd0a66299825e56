//! Resolves a plan's file rules against this host, into the steps that `confine` carries out.
//!
//! This is where patterns, links and git's own files are read. It runs outside the
//! sandbox, before it exists, and changes nothing in the user's tree but for an empty
//! directory where a `private` or `cache` has none to cover.

mod denies;
mod flat;
mod git;
mod guard;
mod links;
mod mount_points;
mod path_tree;
mod patterns;
mod pipes;
mod places;
mod reach;
mod state;
mod survey;
mod system;
mod tree;
mod trouble;
mod view;
mod walk;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use aee_confine::{SOCKET_ABI, Step, What};
use aee_plan::{Access, Effect, FileRule, Files, Origin, Pattern};
use rustix::fs::FileType;

pub use crate::denies::Denies;
pub use crate::flat::{Finding, Flattened, Gap, Narrowings, Originals, Scratch, Unheld, flatten};
pub use crate::git::{Submodules, parse_git_config, set_for_git, staged};
pub use crate::guard::{Breach, Guard, in_git_directory};
pub use crate::links::resolve;
use crate::mount_points::MountPoints;
pub use crate::path_tree::directories_above;
pub use crate::places::Places;
pub use crate::state::{ASIDE, State, control_directory, create_private, state_directory};
use crate::survey::Survey;
pub use crate::system::NAME_FILES;
use crate::tree::{Builder, Layout};
pub use crate::trouble::{Noted, first_unseen, untroubled};
pub use crate::view::View;

/// Stands for `file:line` in the rules that keep a sandbox from its own controls.
pub const CONTROLS: &str = "aee";
/// Each is a mount, and the kernel allows 100,000 in a namespace, pins included.
const MAX_STEPS: usize = 40_000;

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
    #[error("cannot look at {0}, so a rule on it might not hold: {1}")]
    Unseen(String, rustix::io::Errno),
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
    pub supplied: Vec<Supplied>,
}

/// A read-only file of the shim's making.
pub struct Supplied {
    /// Has no link in it.
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    /// It takes the place of the host's file, and only where that is readable.
    pub stand_in: bool,
}

pub struct Resolved {
    pub steps: Vec<Step>,
    pub pins: BTreeMap<PathBuf, Vec<PathBuf>>,
    pub notices: Vec<String>,
    pub unenforced: Vec<Unenforced>,
    pub guard: Guard,
    pub view: View,
    pub narrowings: Narrowings,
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
    let mut survey = Survey::new(&places, files);
    let grants = survey.grants()?;
    survey.directories(&files.directories, &state, &mut mount_points)?;

    // Were these missing, the sandbox could put a link in their place for a later run to follow.
    let stores = [state.caches.clone(), state.aside.clone(), control_directory(&places.home)];
    stores
        .iter()
        .filter(|store| survey.reach.at(&resolve(store).path).has(Access::WRITE))
        .for_each(|store| drop(state::create(store)));
    survey.rules.push(control(&controls.read_only, Access::WRITE)?);
    survey.rules.push(control(&[&controls.hidden[..], &stores].concat(), Access::FILE | Access::SOCKET)?);
    let (walker, found) = survey.restrictions();

    if landlock_abi < SOCKET_ABI {
        system::host_sockets().iter().for_each(|socket| _ = survey.at(socket, Some(FileType::Socket)));
    }
    survey.at(&places.workspace, Some(FileType::Directory)).supply = Some(What::Directory);
    let typed = places.as_typed.as_deref().map(resolve).filter(|typed| typed.path == places.workspace);
    survey.supply_links(&typed.map(|typed| typed.links).unwrap_or_default());
    let Survey { rules, mut events, mut notices, unenforced, .. } = survey;
    system::supply(&mut events, &places.home, &controls.supplied);
    let build = |events: &_| Builder { rules: &rules, landlock_abi, layout: Layout::default() }.build(events);
    let mut layout = build(&events);
    let pipes: Vec<_> = layout.only_read_only.iter().flat_map(|top| pipes::under(top)).collect();
    if !pipes.is_empty() {
        pipes.into_iter().for_each(|pipe| events.entry(pipe).or_default().kind = Some(FileType::Fifo));
        layout = build(&events);
    }
    let Layout { mut steps, pins, access, causes, narrowed, .. } = layout;
    let rules = Arc::<[FileRule]>::from(rules);
    if steps.len() > MAX_STEPS {
        return Err(Error::TooManyMounts(steps.len()));
    }

    let view = View::new(places, state, mount_points, access.clone(), &steps, causes, &rules);
    let guard = Guard::new(walker, grants, Arc::clone(&rules), access, &view.places, found);
    notices.extend(view.warnings(files, &steps));
    view.fit_git(&mut steps, environment);
    let pins = pins.into_iter().map(|(grant, paths)| (grant, paths.into_iter().collect())).collect();
    Ok(Resolved {
        steps,
        pins,
        notices,
        unenforced,
        guard,
        view,
        narrowings: Narrowings { rules, paths: narrowed },
    })
}

/// What each grant reaches through a link, by the position of its rule.
pub fn through_links(files: &Files, places: &Places) -> Result<Vec<(usize, PathBuf)>, Error> {
    let mut survey = Survey::new(places, files);
    survey.grants().map(|_| survey.linked)
}

fn control(paths: &[PathBuf], access: Access) -> Result<FileRule, Error> {
    let pattern = |path: &PathBuf| {
        let plain = links::without_climbing(path);
        plain.to_str().map(Pattern::at).ok_or_else(|| Error::Unnamed(path.display().to_string()))
    };
    let origin = Origin {
        rule: CONTROLS.to_owned(),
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
