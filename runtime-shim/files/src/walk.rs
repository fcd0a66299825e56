//! Matches patterns against the disk.
//!
//! A directory is listed only where a wildcard is live; plain names are looked up.
//! `**` follows no link. A link that a name or `*` matches is followed, and what
//! lies behind it is found under its real path.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_plan::Access;
use rustix::fs::{CWD, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use crate::identity::{self, FileId};
use crate::io_faults::IoFault;
use crate::links::{Link, resolve, try_kind_of};
use crate::patterns::{PatternNode, RuleId};
use crate::reach::Reach;
use crate::rules::{Alias, MatchProgress, Matcher};

/// With fewer directories on a level, threads cost more than they save.
const PARALLEL_FROM: usize = 96;
const MAX_THREADS: usize = 8;
const LISTING_BUFFER_BYTES: usize = 16 << 10;
/// How many levels of a denied directory are looked through where no grant reaches it.
const LEVELS_OUTSIDE_GRANTS: usize = 3;

/// How much of the disk a walk looks at.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Thoroughness {
    /// The walk lists no directory that a grant reaches, so its cost does not depend on the workspace.
    SpeltNames,
    /// It also lists the directories in which a wildcard could match.
    Wildcards,
    /// It also looks at all that lies under a match.
    Contents,
}

/// The settings of one breadth-first walk from the root.
pub struct Walker<'a> {
    pub matcher: &'a Matcher,
    /// For each rule, the kinds of grant within which it matters. `NONE` leaves the rule out of the walk.
    pub bears_on: Vec<Access>,
    pub reach: &'a Reach,
    pub thoroughness: Thoroughness,
    /// Picks the directories in which only the names that a pattern spells out are looked at.
    pub is_skipped: &'a (dyn Fn(&Path) -> bool + Sync),
}

/// A file at which one of a rule's patterns ends, by its real path.
#[derive(Clone)]
pub struct PathMatch {
    pub path: PathBuf,
    pub kind: FileType,
    pub rule: RuleId,
    /// The links that the walk followed to get here.
    pub links: Arc<[Link]>,
}

/// What a walk has found. Call `complete` before relying on it.
#[derive(Default)]
pub struct WalkResult {
    pub matches: Vec<PathMatch>,
    /// The paths at which an exception ends what a rule covers.
    pub exceptions: Vec<(PathBuf, FileType)>,
    pub aliases: Vec<Alias>,
    /// The covered files that have another hard link.
    pub hard_linked: Vec<(FileId, PathBuf)>,
    /// The first lookup that failed for an I/O fault, so that something may be missing.
    fault: Option<IoFault>,
    /// The directories that are still to be looked into.
    directories: Vec<Visit>,
}

/// A file that the walk has reached.
#[derive(Clone)]
struct Visit {
    path: PathBuf,
    /// The path as the patterns spell it, if a link led here.
    name: Option<PathBuf>,
    progress: MatchProgress,
    links: Arc<[Link]>,
}

impl Walker<'_> {
    pub fn walk(&self) -> WalkResult {
        let mut all = WalkResult::default();
        let mut behind_links = HashSet::new();
        let root =
            Visit { path: "/".into(), name: None, progress: self.matcher.at_root(), links: Arc::default() };
        self.record_matches(root, FileType::Directory, &mut all);
        while !all.directories.is_empty() {
            let mut level = std::mem::take(&mut all.directories);
            // Links can form a loop, so a directory behind one is visited only once in each state of the
            // patterns.
            level.retain(|visit| {
                if visit.name.is_none() {
                    return true;
                }
                let mut progress = visit.progress.clone();
                for (_, below) in &mut progress.covering {
                    *below = 0;
                }
                behind_links.insert((visit.path.clone(), progress))
            });
            self.look_into_all(&level, &mut all);
        }
        all
    }

    fn look_into_all(&self, visits: &[Visit], all: &mut WalkResult) {
        let look = |visits: &[Visit]| {
            let mut found = WalkResult::default();
            for visit in visits {
                self.look_into(visit, &mut found);
            }
            found
        };
        if visits.len() < PARALLEL_FROM {
            return all.append(look(visits));
        }
        let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS));
        std::thread::scope(|scope| {
            let spawn = |part| (part, std::thread::Builder::new().spawn_scoped(scope, move || look(part)));
            let parts: Vec<_> = visits.chunks(visits.len().div_ceil(threads)).map(spawn).collect();
            // Joining each thread, not only its work, leaves none running when the sandbox is forked.
            for (part, thread) in parts {
                all.append(thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| look(part)));
            }
        });
    }

    /// Examines the entries of one directory that could matter: by listing it if a wildcard needs that, and
    /// else by name.
    fn look_into(&self, visit: &Visit, found: &mut WalkResult) {
        let here = self.reach.at(&visit.path);
        let ahead = self.reach.at_or_below(&visit.path);
        let matters = |node: &&PatternNode| match node.looping {
            true if self.thoroughness == Thoroughness::SpeltNames || (self.is_skipped)(&visit.path) => false,
            true => self.any_bears_on(&node.beyond, visit, ahead),
            false => self.any_bears_on(&node.beyond, visit, Access::FILE | Access::SOCKET),
        };
        let nodes: Vec<_> = self.matcher.nodes(&visit.progress).filter(matters).collect();
        let is_granted = here != Access::empty();
        let needs_listing = |node: &&PatternNode| match node.looping {
            // A link on the way to a grant may lead into it.
            true => is_granted || !node.globs.is_empty(),
            false => !node.globs.is_empty() && (!is_granted || self.thoroughness > Thoroughness::SpeltNames),
        };
        let is_covered = self.thoroughness == Thoroughness::Contents
            && !(self.is_skipped)(&visit.path)
            && visit.progress.covering.iter().any(|(rule, below)| {
                self.any_bears_on(&[*rule], visit, Access::FILE)
                    && (is_granted || (ahead == Access::empty() && *below < LEVELS_OUTSIDE_GRANTS))
            });
        if is_covered || nodes.iter().any(needs_listing) {
            match self.list(visit, found) {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR) => return,
                // A directory that cannot be listed may still let its entries be found by name.
                Err(errno) => found.note_fault(&visit.path, errno),
            }
        }
        let mut names: BTreeSet<_> =
            nodes.iter().flat_map(|node| node.names.keys()).map(AsRef::as_ref).collect();
        if nodes.iter().any(|node| node.looping || !node.globs.is_empty()) {
            names.extend(self.reach.names_toward_grants(&visit.path));
        }
        for name in names {
            self.look_up(visit, name, found);
        }
    }

    fn any_bears_on(&self, rules: &[RuleId], visit: &Visit, granted: Access) -> bool {
        let bears =
            |rule: &RuleId| self.bears_on.get(*rule).is_some_and(|own| *own & granted != Access::empty());
        rules.iter().any(|rule| bears(rule) && visit.progress.still_applies(*rule))
    }

    fn list(&self, visit: &Visit, found: &mut WalkResult) -> rustix::io::Result<()> {
        let directory = rustix::fs::open(
            &visit.path,
            OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let mut buffer = [std::mem::MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
        let mut entries = RawDir::new(directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            match (OsStr::from_bytes(entry.file_name().to_bytes()), entry.file_type()) {
                (name, _) if name == "." || name == ".." => {}
                (name, FileType::Unknown) => self.look_up(visit, name, found),
                (name, kind) => self.entry(visit, name, kind, found),
            }
        }
        Ok(())
    }

    fn look_up(&self, parent: &Visit, name: &OsStr, found: &mut WalkResult) {
        let path = parent.path.join(name);
        match try_kind_of(&path) {
            Ok(kind) => self.entry(parent, name, kind, found),
            Err(errno) => found.note_fault(&path, errno),
        }
    }

    fn entry(&self, parent: &Visit, name: &OsStr, kind: FileType, found: &mut WalkResult) {
        let is_plain = !matches!(kind, FileType::Directory | FileType::Symlink);
        let mut progress = parent.progress.clone();
        self.matcher.step(&mut progress, name);
        if is_plain && progress.covering.is_empty() && parent.progress.covering.is_empty() {
            return;
        }
        let path = parent.path.join(name);
        let name = parent.name.as_ref().map(|above| above.join(name));
        if parent.progress.covering.iter().any(|(rule, _)| !progress.still_applies(*rule)) {
            found.exceptions.push((path.clone(), kind));
        }
        let visit = Visit { path, name, progress, links: Arc::clone(&parent.links) };
        match kind {
            FileType::Symlink => self.follow_link(visit, found),
            _ => self.record_matches(visit, kind, found),
        }
    }

    /// Follows a link that a name or `*` has matched, and records its target as an alias.
    fn follow_link(&self, visit: Visit, found: &mut WalkResult) {
        let named: Vec<_> =
            self.matcher.matched(&visit.progress).chain(self.matcher.aimed(&visit.progress)).collect();
        if !self.any_bears_on(&named, &visit, Access::FILE | Access::SOCKET) {
            return;
        }
        let resolved = resolve(&visit.path);
        let name = visit.name.unwrap_or_else(|| visit.path.clone());
        found.fault = found.fault.take().or(resolved.fault);
        // Each further link in the chain gets the name too, so that it cannot be made to lead somewhere else.
        let further =
            resolved.links.iter().skip(1).map(|link| link.at.join(&link.rest).components().collect());
        for real in further.chain([resolved.path.clone()]) {
            found.aliases.push(Alias { real, name: name.clone() });
        }
        if let Some(kind) = resolved.kind {
            let links = [&*visit.links, &resolved.links].concat().into();
            self.record_matches(
                Visit { path: resolved.path, name: Some(name), progress: visit.progress, links },
                kind,
                found,
            );
        }
    }

    fn record_matches(&self, visit: Visit, kind: FileType, found: &mut WalkResult) {
        for rule in self.matcher.matched(&visit.progress) {
            found.matches.push(PathMatch {
                path: visit.path.clone(),
                kind,
                rule,
                links: Arc::clone(&visit.links),
            });
        }
        if kind.is_dir() {
            found.directories.push(visit);
        } else if self.thoroughness == Thoroughness::Contents && !visit.progress.covering.is_empty() {
            match identity::facts(CWD, &visit.path) {
                Ok(facts) if facts.names > 1 => found.hard_linked.push((facts.id, visit.path)),
                Ok(_) => {}
                Err(errno) => found.note_fault(&visit.path, errno),
            }
        }
    }
}

impl WalkResult {
    /// Fails if an I/O fault may have kept something from being found.
    pub fn complete(mut self) -> Result<Self, IoFault> {
        self.fault.take().map_or(Ok(self), Err)
    }

    fn note_fault(&mut self, path: &Path, errno: Errno) {
        self.fault = self.fault.take().or_else(|| IoFault::new(path, errno));
    }

    fn append(&mut self, mut other: Self) {
        self.matches.append(&mut other.matches);
        self.exceptions.append(&mut other.exceptions);
        self.aliases.append(&mut other.aliases);
        self.hard_linked.append(&mut other.hard_linked);
        self.directories.append(&mut other.directories);
        self.fault = self.fault.take().or(other.fault);
    }
}
