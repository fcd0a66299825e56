//! A map from the host's paths to what the mounts and Landlock permit there, before the broker narrows it.

use std::path::{Path, PathBuf};

use aee_plan::Access;

use crate::path_tree::PathTree;

/// What the sandbox may do with the host's files, stored at each path where that may change.
#[derive(Clone, Default)]
pub struct Rights(PathTree<Option<(PathBuf, Access)>>);

impl Rights {
    /// Returns the rights at `real`, which has no link in it.
    pub fn at(&self, real: &Path) -> Access {
        self.0.nearest(real).map_or(Access::empty(), |(_, access)| *access)
    }

    pub fn set(&mut self, real: &Path, access: Access) {
        self.0.insert(real, (real.to_owned(), access));
    }

    /// Returns each path under `directory` at which rights were set.
    pub fn below(&self, directory: &Path) -> impl Iterator<Item = &(PathBuf, Access)> {
        self.0.below(directory).flatten()
    }
}
