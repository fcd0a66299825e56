//! Records where the grants lie, so that a walk follows a `**` only where its rule could matter.
//!
//! Denies are not taken into account.

use std::ffi::OsStr;
use std::path::Path;

use aee_plan::Access;

use crate::path_tree::PathTree;

#[derive(Default)]
struct GrantsAtPath {
    /// What is granted at this very path.
    here: Access,
    /// What is granted somewhere beneath it.
    below: Access,
    /// This is a `private` or `cache` directory, which hides the grants above it.
    is_private: bool,
}

/// The grants and the private directories, by real path.
#[derive(Default)]
pub struct Reach(PathTree<GrantsAtPath>);

impl Reach {
    /// Returns a reach in which everything is granted, for a walk that has no bounds.
    pub fn everywhere() -> Self {
        let mut reach = Self::default();
        reach.mark_private(Path::new("/"));
        reach.grant(Path::new("/"), Access::FILE | Access::SOCKET);
        reach
    }

    pub fn grant(&mut self, path: &Path, access: Access) {
        self.0.update(path, |grants, is_there| {
            let granted = if is_there { &mut grants.here } else { &mut grants.below };
            *granted |= access;
        });
    }

    pub fn mark_private(&mut self, path: &Path) {
        self.0.update(path, |grants, is_there| grants.is_private |= is_there);
    }

    /// Returns what is granted at `path`, before any deny.
    pub fn at(&self, path: &Path) -> Access {
        self.0.along(path).fold(Access::empty(), |above, grants| {
            if grants.is_private { grants.here } else { above | grants.here }
        })
    }

    pub fn at_or_below(&self, path: &Path) -> Access {
        self.at(path) | self.0.get(path).map_or(Access::empty(), |grants| grants.below)
    }

    /// Returns the names in `directory` that lead to a grant.
    pub fn names_toward_grants(&self, directory: &Path) -> impl Iterator<Item = &OsStr> {
        self.0.names_in(directory)
    }

    /// Returns the writable grants above `path`, innermost first.
    pub fn writable_above<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let above = path.parent().unwrap_or(Path::new(""));
        let levels: Vec<_> = self.0.along(above).collect();
        let each = above.ancestors().skip(above.iter().count() - levels.len()).zip(levels.into_iter().rev());
        each.filter(|(_, grants)| grants.here.contains(Access::WRITE)).map(|(path, _)| path)
    }
}
