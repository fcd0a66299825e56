//! Divides the sandbox's view into the host's files, the sandbox's own, and what is not there at all.
//!
//! The broker looks a path up here first, since the rules apply only to the host's files.

use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_plan::Access;

use crate::path_tree::PathTree;
use crate::rights::Rights;

/// Whose files a part of the sandbox's view shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Region {
    /// The host's files, with the rights that their grants add up to. The rules are about these alone.
    Host(Access),
    /// The sandbox's own files.
    Own,
    /// No mount or grant reaches the path.
    Outside,
}

/// The regions, by the path at which each begins. An inner region hides an outer one.
#[derive(Clone, Default)]
pub struct Regions(PathTree<Option<(PathBuf, Region)>>);

impl Regions {
    pub(crate) fn of_mounts(steps: &[MountStep], rights: &Rights) -> Self {
        let mut regions = Self::default();
        for MountStep { path, what, .. } in steps {
            match what {
                MountKind::Unchanged | MountKind::Bind { .. } | MountKind::Procfs { .. } => {
                    regions.set(path, Region::Host(rights.at(path)));
                }
                MountKind::Private { .. }
                | MountKind::BindFrom(_)
                | MountKind::Socket(_)
                | MountKind::Skeleton { .. }
                | MountKind::Mask
                | MountKind::Devpts
                | MountKind::File(_) => regions.set(path, Region::Own),
                MountKind::Directory | MountKind::Link(_) => {}
            }
        }
        regions
    }

    pub fn set(&mut self, top: &Path, region: Region) {
        self.0.insert(top, (top.to_owned(), region));
    }

    /// Returns the region that holds `path`, which has no link in it.
    pub fn at(&self, path: &Path) -> Region {
        self.0.nearest(path).map_or(Region::Outside, |(_, region)| *region)
    }

    /// Returns each region that begins under `directory`. The rules know a region by that path, so it must
    /// not move.
    pub fn below(&self, directory: &Path) -> impl Iterator<Item = &(PathBuf, Region)> {
        self.0.below(directory).flatten()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &(PathBuf, Region)> {
        self.0.get(Path::new("/")).into_iter().flatten().chain(self.below(Path::new("/")))
    }
}
