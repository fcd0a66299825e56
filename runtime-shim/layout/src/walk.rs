//! Matches patterns against the disk, in one walk.
//!
//! A directory is listed only where a wildcard is live; plain names are looked up.
//! `**` follows no link. A link that a name or `*` matches is followed, and what
//! lies behind it is marked under its real path, with the route that led there.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_plan::Access;
use rustix::fs::{FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use crate::Noted;
use crate::links::{Link, kind_of, resolve, try_kind_of};
use crate::patterns::{Node, Patterns, RuleId, State};
use crate::reach::Reach;

/// With fewer directories on a level, threads cost more than they save.
const PARALLEL_FROM: usize = 96;

/// The links that the walk took to get somewhere. Each route is a separate match of its rule.
#[derive(Clone, Debug, Default)]
pub struct Route(pub Option<Arc<Vec<Link>>>);

impl Route {
    pub fn links(&self) -> &[Link] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    pub fn same(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

#[derive(Clone, Debug)]
pub struct Mark {
    pub path: PathBuf,
    pub kind: FileType,
    pub rule: RuleId,
    pub change: Change,
    pub route: Route,
    /// See [`Visit::unpacking`].
    pub unpacking: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The rule covers this and what is under it.
    Enter,
    /// An `except` takes this out again.
    Leave,
    /// The rule denies writing this directory, but an `except` names something in it that may
    /// be created or replaced. So it stays writable, and each other entry is marked.
    Open,
    /// A directory in a grant that could hold a match, and cannot be read.
    Unreadable,
}

/// A directory to look into.
#[derive(Clone, Debug, Default)]
pub struct Visit {
    pub path: PathBuf,
    targets: Vec<State>,
    excepts: Vec<State>,
    covering: Vec<RuleId>,
    open: Vec<RuleId>,
    excepted: Vec<RuleId>,
    route: Route,
    /// More than a `**` led here.
    pub aimed: bool,
    /// In a directory made during the run where no rule was aiming: a clone, a package or an archive.
    pub unpacking: bool,
}

#[derive(Default)]
pub struct Found {
    pub marks: Vec<Mark>,
    pub visits: Vec<Visit>,
    /// The links that were followed.
    pub links: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct Role {
    /// The grants that the rule bears on. `NONE` switches it off.
    pub bears_on: Access,
    pub may_open: bool,
}

/// A set of paths, by hash to stay small. A collision only makes a new directory count as an old one.
#[derive(Default)]
pub struct Directories(RandomState, HashSet<u64>);

impl Directories {
    pub fn of(visits: &[Visit]) -> Self {
        let hasher = RandomState::new();
        let hashes = visits.iter().map(|visit| hasher.hash_one(visit.path.as_os_str())).collect();
        Self(hasher, hashes)
    }

    fn contains(&self, path: &Path) -> bool {
        self.1.contains(&self.0.hash_one(path.as_os_str()))
    }
}

pub struct Walker {
    pub targets: Patterns,
    pub excepts: Patterns,
    pub roles: Vec<Role>,
    pub reach: Reach,
    /// The directories that were looked into at launch, once that is over.
    pub at_launch: Option<Directories>,
}

impl Walker {
    /// Every mark, and every directory looked into, shallowest first.
    pub fn walk(&self) -> Found {
        let (mut all, mut level) = (Found::default(), Found::default());
        let root = Visit {
            path: "/".into(),
            targets: self.targets.start(),
            excepts: self.excepts.start(),
            ..Visit::default()
        };
        self.arrive(root, FileType::Directory, &[], &mut level);
        while !level.visits.is_empty() {
            let next = self.list_all(&level.visits);
            all.append(std::mem::replace(&mut level, next));
        }
        all.append(level);
        all
    }

    fn list_all(&self, visits: &[Visit]) -> Found {
        let list = |visits: &[Visit]| {
            let mut found = Found::default();
            visits.iter().for_each(|visit| self.list(visit, &mut found));
            found
        };
        if visits.len() < PARALLEL_FROM {
            return list(visits);
        }
        let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(8));
        std::thread::scope(|scope| {
            let spawn = |part| (part, std::thread::Builder::new().spawn_scoped(scope, move || list(part)));
            let parts: Vec<_> = visits.chunks(visits.len().div_ceil(threads)).map(spawn).collect();
            // Joining each thread, not only its work, leaves none running when the sandbox is forked.
            parts.into_iter().fold(Found::default(), |mut all, (part, thread)| {
                all.append(thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| list(part)));
                all
            })
        })
    }

    pub fn list(&self, visit: &Visit, found: &mut Found) {
        let excepts = visit
            .excepts
            .iter()
            .map(|state| self.excepts.node(*state))
            .filter(|node| goes_on(node, &visit.covering));
        let nodes: Vec<_> =
            visit.targets.iter().map(|state| self.targets.node(*state)).chain(excepts).collect();
        let wild = !visit.open.is_empty() || nodes.iter().any(|node| node.looping || !node.globs.is_empty());
        let (names, mut own) =
            (|| nodes.iter().flat_map(|node| node.names.keys()).map(AsRef::as_ref), Found::default());
        let looked = match wild {
            true => self.read_directory(visit, &mut own),
            false => BTreeSet::from_iter(names())
                .into_iter()
                .try_for_each(|name| self.look_up(visit, name, &mut own)),
        };
        match looked {
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR) => found.append(own),
            // Nothing here is in the sandbox, so covering it would not hold a rule in the grants under it.
            Err(_) if self.reach.at(&visit.path) == Access::NONE => {
                for name in BTreeSet::from_iter(names().chain(self.reach.ways_down(&visit.path))) {
                    self.look_up(visit, name, found).noted(&visit.path.join(name));
                }
            }
            Err(_) => {
                let rules: BTreeSet<_> = self.waiting(visit).collect();
                found.append(own);
                found.marks.extend(
                    rules.into_iter().map(|rule| visit.mark(FileType::Directory, *rule, Change::Unreadable)),
                );
            }
        }
    }

    fn read_directory(&self, visit: &Visit, found: &mut Found) -> rustix::io::Result<()> {
        let directory = rustix::fs::open(
            &visit.path,
            OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let mut buffer = [std::mem::MaybeUninit::uninit(); 16 << 10];
        let mut entries = RawDir::new(directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            match (OsStr::from_bytes(entry.file_name().to_bytes()), entry.file_type()) {
                (name, _) if name == "." || name == ".." => {}
                (name, FileType::Unknown) => self.look_up(visit, name, found)?,
                (name, kind) => self.entry(visit, name, kind, found),
            }
        }
        Ok(())
    }

    pub fn look_up(&self, parent: &Visit, name: &OsStr, found: &mut Found) -> rustix::io::Result<()> {
        match try_kind_of(&parent.path.join(name)) {
            Ok(kind) => self.entry(parent, name, kind, found),
            Err(Errno::NOENT) => {}
            // No file can have this name, so nothing is hidden from us.
            Err(Errno::NAMETOOLONG) if name.len() > 255 => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    fn entry(&self, parent: &Visit, name: &OsStr, kind: FileType, found: &mut Found) {
        let advanced = self.targets.advance(&parent.targets, name);
        let aimed = !advanced.is_empty() || !parent.open.is_empty();
        if !aimed && !kind.is_dir() && parent.covering.is_empty() {
            return;
        }
        let path = parent.path.join(name);
        let made = !aimed && self.at_launch.as_ref().is_some_and(|old| !old.contains(&path));
        let mut visit = Visit {
            path,
            unpacking: parent.unpacking || made,
            targets: if kind.is_dir() {
                self.targets.with_loops(&parent.targets, advanced)
            } else {
                advanced
            },
            excepts: self.excepts.with_loops(&parent.excepts, self.excepts.advance(&parent.excepts, name)),
            covering: parent.covering.clone(),
            open: Vec::new(),
            excepted: parent.excepted.clone(),
            route: parent.route.clone(),
            aimed,
        };
        if kind != FileType::Symlink {
            return self.arrive(visit, kind, &parent.open, found);
        }
        if !aimed {
            return;
        }
        let resolved = resolve(&visit.path);
        visit.covering.clear();
        self.arrive(visit.clone(), kind, &parent.open, found);
        found.links.extend(resolved.links.iter().map(|link| link.at.clone()));
        visit.path = resolved.path;
        visit.route = Route(Some(Arc::new([parent.route.links(), &resolved.links].concat())));
        if let Some(kind) = resolved.kind {
            self.arrive(visit, kind, &parent.open, found);
        }
    }

    /// Marks what changes at `visit`, and queues it if anything is left to find under it.
    fn arrive(&self, mut visit: Visit, kind: FileType, open_above: &[RuleId], found: &mut Found) {
        for rule in self.excepts.ends(&visit.excepts).collect::<Vec<_>>() {
            if visit.covering.extract_if(.., |covering| *covering == rule).count() > 0 {
                found.marks.push(visit.mark(kind, rule, Change::Leave));
            }
            visit.excepted.push(rule);
        }
        let matched = self.targets.ends(&visit.targets).chain(open_above.iter().copied());
        let matched: BTreeSet<_> = matched.filter(|rule| self.is_on(*rule, &visit)).collect();
        for rule in
            matched.iter().copied().chain(std::mem::take(&mut visit.covering)).collect::<BTreeSet<_>>()
        {
            if kind.is_dir() && self.must_open(&visit, rule, open_above.contains(&rule)) {
                visit.open.push(rule);
                found.marks.push(visit.mark(kind, rule, Change::Open));
            } else {
                visit.covering.push(rule);
                found.marks.extend(matched.contains(&rule).then(|| visit.mark(kind, rule, Change::Enter)));
            }
        }
        if !kind.is_dir() {
            return;
        }
        let reach =
            if visit.path == Path::new("/proc") { Access::NONE } else { self.reach.at_or_below(&visit.path) };
        let mut targets = std::mem::take(&mut visit.targets);
        targets.retain(|state| {
            let node = self.targets.node(*state);
            let matters = |rule: &RuleId| !node.looping || self.role(*rule).bears_on & reach != Access::NONE;
            node.beyond.iter().any(|rule| self.is_on(*rule, &visit) && matters(rule))
        });
        visit.targets = targets;
        let holes = reach != Access::NONE
            && visit.excepts.iter().any(|state| goes_on(self.excepts.node(*state), &visit.covering));
        if holes || !visit.targets.is_empty() || !visit.open.is_empty() {
            found.visits.push(visit);
        }
    }

    /// A read-only mount would forbid creating or replacing what an `except` names. An exception
    /// for an existing directory does not need that, nor does a `**` that only drifted in from above.
    fn must_open(&self, visit: &Visit, rule: RuleId, open_above: bool) -> bool {
        let has = |state: &State| self.excepts.node(*state).beyond.binary_search(&rule).is_ok();
        let uses = |state: &State| has(state) || self.excepts.node(*state).ends.contains(&rule);
        let wants = |node: &Node| match node.looping {
            true => open_above,
            false => {
                node.any_depth.iter().chain(node.globs.iter().map(|(_, state)| state)).any(uses)
                    || node.names.iter().any(|(name, state)| {
                        uses(state) && !kind_of(&visit.path.join(name)).is_some_and(FileType::is_dir)
                    })
            }
        };
        self.role(rule).may_open
            && visit.excepts.iter().filter(|state| has(state)).any(|state| wants(self.excepts.node(*state)))
    }

    /// Whether a rule that is switched on could match in this directory.
    pub fn is_live(&self, visit: &Visit) -> bool {
        self.waiting(visit).next().is_some()
    }

    fn waiting<'a>(&'a self, visit: &'a Visit) -> impl Iterator<Item = &'a RuleId> {
        let rules =
            visit.targets.iter().flat_map(|state| &self.targets.node(*state).beyond).chain(&visit.open);
        rules.filter(|rule| self.is_on(**rule, visit))
    }

    fn is_on(&self, rule: RuleId, visit: &Visit) -> bool {
        self.role(rule).bears_on != Access::NONE && !visit.excepted.contains(&rule)
    }

    fn role(&self, rule: RuleId) -> Role {
        self.roles.get(rule).copied().unwrap_or(Role { bears_on: Access::NONE, may_open: false })
    }
}

fn goes_on(node: &Node, rules: &[RuleId]) -> bool {
    rules.iter().any(|rule| node.beyond.binary_search(rule).is_ok())
}

impl Visit {
    pub fn same_as(&self, other: &Self) -> bool {
        (&self.targets, &self.excepts, &self.open) == (&other.targets, &other.excepts, &other.open)
    }

    fn mark(&self, kind: FileType, rule: RuleId, change: Change) -> Mark {
        Mark {
            path: self.path.clone(),
            kind,
            rule,
            change,
            route: self.route.clone(),
            unpacking: self.unpacking,
        }
    }
}

impl Found {
    fn append(&mut self, mut other: Self) {
        self.marks.append(&mut other.marks);
        self.visits.append(&mut other.visits);
        self.links.append(&mut other.links);
    }
}
