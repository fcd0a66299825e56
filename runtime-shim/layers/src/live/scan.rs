//! Lists a running sandbox's top layer, and finds where two such listings differ.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::MappedFiles;
use super::directory::Directory;
use crate::attributes::Attributes;
use crate::bases::permissions;
use crate::compare::is_plain;
use crate::timestamp::{Timestamp, change_time};
use crate::{Result, overlay};

/// The clock of change times ticks at least this often, in milliseconds.
const LONGEST_TICK: usize = 20;

/// One entry of the top layer.
#[derive(Clone)]
pub struct Node {
    pub kind: NodeKind,
    pub children: BTreeMap<OsString, Node>,
}

#[derive(Clone, PartialEq)]
pub enum NodeKind {
    /// A directory. Its times are left out, since a file that came and went is no change.
    Directory { is_opaque: bool, mode: u32, attributes: Attributes },
    /// A regular file or a link.
    File { inode: u64, changed: Timestamp, is_mapped: bool },
    /// A whiteout. A pipe or a socket counts as one, since it hides what is below and holds no work.
    Nothing,
}

/// The names in a directory at which, or beneath which, something differs.
#[derive(Default)]
pub struct Differences(pub BTreeMap<OsString, Difference>);

pub enum Difference {
    /// The entry has come, gone or been replaced, with all that is beneath it.
    Whole,
    /// It is the same directory, whose mode or entries differ.
    Within(Differences),
}

impl Differences {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Node {
    pub fn scan(directory: &Directory, mapped: &MappedFiles) -> Result<Self> {
        let mut children = BTreeMap::new();
        for name in directory.names()? {
            let kind = match directory.look_at(&name)? {
                None => continue,
                Some(found) if found.is_dir() => {
                    let child = Self::scan(&directory.enter(&name)?, mapped)?;
                    children.insert(name, child);
                    continue;
                }
                Some(found) if is_plain(&found) => NodeKind::File {
                    inode: found.ino(),
                    changed: change_time(&found),
                    is_mapped: !mapped.is_empty() && mapped.contains(&directory.shown.join(&name)),
                },
                Some(_) => NodeKind::Nothing,
            };
            children.insert(name, Self { kind, children: BTreeMap::new() });
        }
        let (path, found) = (directory.own_path(), directory.metadata()?);
        let is_opaque = overlay::hides_lower(&path, &found);
        let kind = NodeKind::Directory {
            is_opaque,
            mode: permissions(&found),
            attributes: Attributes::read(&path)?,
        };
        Ok(Self { kind, children })
    }

    /// Returns how this directory's entries differ from those that it had `before`.
    pub fn differences(&self, before: Option<&Self>) -> Differences {
        let old = before.map(|before| &before.children);
        let gone = old.into_iter().flat_map(BTreeMap::keys).filter(|name| !self.children.contains_key(*name));
        let mut all = BTreeMap::from_iter(gone.map(|name| (name.clone(), Difference::Whole)));
        for (name, child) in &self.children {
            all.extend(
                child.difference(old.and_then(|old| old.get(name))).map(|found| (name.clone(), found)),
            );
        }
        Differences(all)
    }

    fn difference(&self, before: Option<&Self>) -> Option<Difference> {
        match (&self.kind, before.map(|before| &before.kind)) {
            // A directory that is not opaque only adds to the lower layers', even if it is new in this one.
            (
                NodeKind::Directory { is_opaque: false, .. },
                old @ (None | Some(NodeKind::Directory { .. })),
            )
            | (NodeKind::Directory { .. }, old @ Some(NodeKind::Directory { is_opaque: true, .. })) => {
                let within = self.differences(before);
                (old != Some(&self.kind) || !within.is_empty()).then_some(Difference::Within(within))
            }
            (NodeKind::File { is_mapped: true, .. }, _) => Some(Difference::Whole),
            (new, old) => (old != Some(new)).then_some(Difference::Whole),
        }
    }

    fn newest_change(&self) -> Option<Timestamp> {
        match self.kind {
            NodeKind::File { changed, .. } => Some(changed),
            _ => self.children.values().filter_map(Self::newest_change).max(),
        }
    }
}

/// Waits until the clock has passed every change time in these listings, so that the next write to any of
/// their files gives it another.
pub fn outwait(listings: &[Node]) {
    let newest = listings.iter().filter_map(Node::newest_change).max();
    for _ in 0..LONGEST_TICK {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        if Some((now.tv_sec, now.tv_nsec)) > newest {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
