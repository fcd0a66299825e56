//! Matches the file rules against this host as it is now, and gives a mount wherever access changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_lang::{Effect, Evaluator, FileAction, Kind, PathPattern, Places, Policy, Request, Segment};

use crate::ceiling::rooted;

const MAX_ENTRIES: usize = 2_000_000;
const MAX_MOUNTS: usize = 20_000;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub exec: bool,
}

#[derive(Clone, PartialEq)]
pub enum Mount {
    /// The host's file, by its real path.
    Bind(PathBuf, Access),
    /// A directory of the container's own.
    Own,
    Mask {
        is_directory: bool,
    },
}

pub struct Layout {
    /// Each comes after those above it.
    pub mounts: BTreeMap<PathBuf, Mount>,
    /// Links that a sandbox could have planted, and that lead where it has less access.
    pub refused: Vec<PathBuf>,
}

pub fn layout(policy: &Policy, places: &Places) -> Result<Layout, String> {
    let evaluator = Evaluator::new(policy, places.clone());
    let decide = |action, path: &Path| evaluator.decide(&Request::File(action, rooted(path, &[])));
    let allows = |action, path: &Path| decide(action, path).effect == Effect::Allow;
    let access = |path: &Path| Access {
        read: allows(FileAction::Read, path),
        write: allows(FileAction::Write, path),
        exec: allows(FileAction::Exec, path),
    };
    let (named, own) = named(policy, places)?;
    let mut layout =
        Layout { mounts: own.into_iter().map(|path| (path, Mount::Own)).collect(), refused: Vec::new() };
    // What each path is held to, with a link's denies passed on to its target.
    let mut wanted = BTreeMap::<PathBuf, (Access, Access)>::new();
    for path in named.iter().filter(|path| !path.starts_with("/proc") && !is_usual_device(path)) {
        let Ok(real) = path.canonicalize() else { continue };
        let within = if real.is_dir() { access(&path.join("\u{1}")) } else { access(path) };
        let is_planted = |above: &Path| {
            above.is_symlink() && above.parent().is_some_and(|parent| allows(FileAction::Write, parent))
        };
        let is_denied = |action| decide(action, path).rules.iter().any(|rule| rule.effect == Effect::Deny);
        if real != *path && [FileAction::Write, FileAction::Exec].into_iter().any(is_denied) {
            let (there, target) = (access(&real), wanted.get(&real).map(|(_, within)| *within));
            let lesser = both(both(there, target.unwrap_or(there)), within);
            wanted.insert(real.clone(), (lesser, lesser));
        }
        if !path.ancestors().any(is_planted) {
            wanted.entry(path.clone()).or_insert((access(path), within));
        } else if both(within, access(&real)) != within {
            layout.refused.push(path.clone());
        }
    }
    for (path, (itself, within)) in wanted {
        layout.add(&path, itself, within);
    }
    if layout.mounts.len() > MAX_MOUNTS {
        return Err(format!("the file rules need more than {MAX_MOUNTS} mounts; name whole directories"));
    }
    Ok(layout)
}

fn both(one: Access, other: Access) -> Access {
    Access { read: one.read && other.read, write: one.write && other.write, exec: one.exec && other.exec }
}

/// A runtime makes these itself.
fn is_usual_device(path: &Path) -> bool {
    ["", "null", "zero", "full", "random", "urandom", "tty", "pts", "ptmx"]
        .iter()
        .any(|name| Path::new("/dev").join(name) == path)
}

impl Layout {
    fn add(&mut self, path: &Path, itself: Access, within: Access) {
        let above = path.ancestors().skip(1).find_map(|above| Some((above, self.mounts.get(above)?.clone())));
        let inherited =
            if let Some((_, Mount::Bind(_, access))) = &above { *access } else { Access::default() };
        // Inside a bind, a link shows as itself, and its target is judged on its own.
        let shows_as_link = inherited.read && path.is_symlink();
        if shows_as_link
            || (within == inherited && itself.write == inherited.write && !self.mounts.contains_key(path))
        {
            return;
        }
        let mount = match path.canonicalize() {
            Ok(real) if within.read => Mount::Bind(real, within),
            _ if self.mounts.contains_key(path) => return,
            _ => Mount::Mask { is_directory: path.is_dir() },
        };
        self.mounts.insert(path.to_owned(), mount);
        // A mount point cannot be renamed, so the directories on the way become ones.
        if let Some((top, _)) = above.filter(|_| inherited.write) {
            for between in path.ancestors().skip(1).take_while(|between| *between != top) {
                self.mounts.extend(
                    between.canonicalize().map(|real| (between.to_owned(), Mount::Bind(real, inherited))),
                );
            }
        }
    }
}

/// Whatever exists that a rule names, and the `private` and `cache` directories.
fn named(policy: &Policy, places: &Places) -> Result<(BTreeSet<PathBuf>, Vec<PathBuf>), String> {
    let (mut starts, mut own) = (BTreeMap::<PathBuf, BTreeSet<&[Segment]>>::new(), Vec::new());
    let split = |pattern: &'_ PathPattern| {
        let stem: Vec<_> = pattern.segments.iter().map_while(Segment::literal).map(str::to_owned).collect();
        let each = places
            .of(&pattern.anchor)
            .into_iter()
            .map(|start| Path::new("/").join([start, stem.clone()].concat().join("/")));
        (each.collect::<Vec<_>>(), stem.len())
    };
    for rule in &policy.rules {
        match &rule.kind {
            Kind::Files { actions, paths } if !actions.contains(&FileAction::Socket) => {
                for pattern in paths.list.iter().chain(&paths.except) {
                    let (each, fixed) = split(pattern);
                    each.into_iter().for_each(|start| {
                        starts.entry(start).or_default().extend(pattern.segments.get(fixed..))
                    });
                }
            }
            Kind::Directories { paths, .. } => own.extend(paths.iter().flat_map(|path| split(path).0)),
            _ => {}
        }
    }
    let (mut waiting, mut found, mut left) = (Vec::from_iter(starts), BTreeSet::new(), MAX_ENTRIES);
    while let Some((path, patterns)) = waiting.pop() {
        found.extend(patterns.contains(&[][..]).then(|| path.clone()));
        // The root is the container's own, so a grant of it is one of each entry.
        let is_root = path.parent().is_none() && patterns.contains(&[][..]);
        let wants_entries = is_root || patterns.iter().any(|rest| !rest.is_empty());
        for entry in wants_entries.then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten() {
            left = left
                .checked_sub(1)
                .ok_or(format!("the patterns reach more than {MAX_ENTRIES} files; narrow them"))?;
            let (name, is_directory) = (entry.file_name(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
            let mut next: BTreeSet<_> =
                patterns.iter().flat_map(|rest| after(rest, &name.to_string_lossy(), is_directory)).collect();
            next.extend(is_root.then_some(&[][..]));
            waiting.extend(
                (!next.is_empty() && entry.path() != Path::new("/proc")).then(|| (entry.path(), next)),
            );
        }
    }
    Ok((found, own))
}

/// What is left of a pattern under one name. `**` enters no link.
fn after<'a>(pattern: &'a [Segment], name: &str, is_directory: bool) -> Vec<&'a [Segment]> {
    match pattern.split_first() {
        Some((Segment::AnyDepth, rest)) => {
            after(rest, name, is_directory).into_iter().chain(is_directory.then_some(pattern)).collect()
        }
        Some((Segment::Name(glob), rest)) if glob.matches(name) => vec![rest],
        _ => Vec::new(),
    }
}
