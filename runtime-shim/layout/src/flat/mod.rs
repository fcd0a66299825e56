//! The same rules for a sandbox without mounts, where Landlock is all that there is.
//!
//! Landlock's rights only add up on the way down. So a read-only grant with a private directory or one of
//! aee's stores in it is given entry by entry, around that. The broker narrows the rest.

mod scratch;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use aee_confine::{Step, What};
use aee_plan::{Access, Effect, FileRule, Files, Origin};
use rustix::fs::FileType;

pub use self::scratch::Scratch;
use crate::View;
use crate::links::{kind_of, resolve};
use crate::rules::{Region, Regions};
use crate::system::NAME_FILES;
use crate::tree::Rights;

pub struct Flattened {
    pub grants: Vec<(PathBuf, Access)>,
    pub listed: Vec<PathBuf>,
    /// The host's sockets that may be connected to.
    pub sockets: Vec<PathBuf>,
    /// The sandbox may have terminals of its own.
    pub terminals: bool,
    pub scratch: Scratch,
    pub regions: Regions,
    pub unheld: Vec<Unheld>,
}

pub struct Unheld {
    pub origin: Origin,
    pub path: PathBuf,
    pub gap: Gap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    /// It lies in a grant that Landlock cannot leave it out of.
    InGrant,
    /// A `private` or `cache` that no variable can stand for.
    Misplaced,
    /// Root could change the machine's settings through it.
    MachineSettings,
}

/// `environment` gains the variables that name the private directories and the shim's own files.
pub fn flatten(
    files: &Files,
    view: &View,
    steps: &[Step],
    environment: &mut BTreeMap<OsString, OsString>,
) -> io::Result<Flattened> {
    let mut wanted = view.granted.clone();
    NAME_FILES.iter().for_each(|path| wanted.set(&resolve(path.as_ref()).path, Access::NONE));
    let terminals = steps.iter().find(|step| step.what == What::Terminals);
    if let Some(step) = terminals {
        wanted.set(&step.path, Access::NONE);
        wanted.set(&resolve("/dev/ptmx".as_ref()).path, step.grant);
    }
    let stores = view.stores.iter().map(PathBuf::as_path);
    let mut splitter =
        Splitter { wanted: &wanted, stores: stores.collect(), grants: Vec::new(), listed: Vec::new() };
    splitter.visit(Path::new("/"), Access::NONE);
    let Splitter { mut grants, listed, .. } = splitter;
    let mut given = Rights::default();
    grants.iter().for_each(|(path, access)| given.set(path, *access));
    let surplus = |path: &Path| given.at(path) - view.granted.at(path);

    let mut unheld = Vec::new();
    let mut lacks = |origin: &Origin, path: &Path, gap| {
        unheld.push(Unheld { origin: origin.clone(), path: path.to_owned(), gap })
    };
    let mut allows =
        files.rules.iter().filter(|rule| rule.effect == Effect::Allow && rule.access.has(Access::WRITE));
    let is_root = rustix::process::geteuid().is_root();
    for (path, gap, is_open) in [
        ("/dev", Gap::InGrant, surplus("/dev".as_ref()) != Access::NONE),
        ("/proc", Gap::MachineSettings, is_root && given.at("/proc".as_ref()).has(Access::WRITE)),
    ] {
        let covers = |rule: &&FileRule| {
            rule.paths
                .iter()
                .flat_map(|named| view.places.literal(named, Effect::Allow))
                .any(|top| Path::new(path).starts_with(top))
        };
        if is_open {
            let rule = allows.clone().find(covers).or_else(|| allows.next_back());
            rule.into_iter().for_each(|rule| lacks(&rule.origin, path.as_ref(), gap));
        }
    }

    let scratch = Scratch::furnish(steps, view, environment)?;
    for directory in &files.directories {
        for path in view.places.literal(&directory.path, Effect::Allow).iter().map(|path| resolve(path).path)
        {
            if surplus(&path) != Access::NONE {
                lacks(&directory.origin, &path, Gap::InGrant);
            } else if scratch.misplaced.contains(&path) {
                lacks(&directory.origin, &path, Gap::Misplaced);
            }
        }
    }
    let mut regions = Regions::default();
    for path in &listed {
        regions.set(path, Region::Host(given.at(path) | Access::READ));
    }
    for (path, access) in &grants {
        regions.set(path, Region::Host(*access));
    }
    // Nothing in a store is granted unless a writable grant is above it.
    for store in view.stores.iter().filter(|store| given.at(store) == Access::NONE) {
        regions.set(store, Region::Outside);
    }
    for (path, _) in &scratch.grants {
        regions.set(path, Region::Own);
    }
    grants.extend(scratch.grants.iter().cloned());
    let sockets = view.sockets();
    Ok(Flattened { grants, listed, sockets, terminals: terminals.is_some(), scratch, regions, unheld })
}

struct Splitter<'a> {
    wanted: &'a Rights,
    /// aee's own directories. Their names may show, so that the home that holds them can be listed.
    stores: BTreeSet<&'a Path>,
    grants: Vec<(PathBuf, Access)>,
    listed: Vec<PathBuf>,
}

impl Splitter<'_> {
    /// `above` is what the directories above have been given.
    fn visit(&mut self, path: &Path, above: Access) {
        let mut wanted = self.wanted.at(path) & Access::FILE;
        let rights = self.wanted;
        let below: Vec<_> = rights.below(path).collect();
        if wanted == Access::NONE && below.is_empty() {
            return;
        }
        // Entries come and go in /proc as they do in a writable directory.
        let is_processes = path.as_os_str() == "/proc";
        wanted = if is_processes { wanted - Access::EXEC } else { wanted };
        let lacking = below.iter().fold(Access::NONE, |all, (_, access)| all | (wanted - *access));
        let given = above | if wanted.has(Access::WRITE) || is_processes { wanted } else { wanted - lacking };
        if given != above {
            if matches!(kind_of(path), None | Some(FileType::Symlink | FileType::Socket)) {
                return;
            }
            self.grants.push((path.to_owned(), given));
        }
        let mut entries: BTreeSet<_> = rights.ways_down(path).collect();
        if !given.has(wanted) {
            let hides_names = |(point, access): &&(PathBuf, Access)| {
                !access.has(Access::READ)
                    && !self.stores.contains(point.as_path())
                    && kind_of(point).is_some_and(FileType::is_dir)
            };
            if !below.iter().any(hides_names) {
                self.listed.push(path.to_owned());
            }
            entries.extend(std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        entries.iter().for_each(|entry| self.visit(entry, given));
    }
}
