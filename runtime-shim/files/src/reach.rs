//! Where the grants lie, so that a `**` is followed only where its rule could matter.

use std::ffi::OsStr;
use std::path::Path;

use aee_plan::Access;

use crate::path_tree::PathTree;

#[derive(Default)]
struct GrantsAtPath {
    here: Access,
    below: Access,
    /// A directory of the sandbox's own, which hides the grants above it.
    is_private: bool,
}

#[derive(Default)]
pub struct Reach(PathTree<GrantsAtPath>);

impl Reach {
    pub fn everywhere() -> Self {
        let mut reach = Self::default();
        reach.mark_private(Path::new("/"));
        reach.grant(Path::new("/"), Access::FILE | Access::SOCKET);
        reach
    }

    pub fn grant(&mut self, path: &Path, access: Access) {
        self.0.update(path, |grants, is_there| {
            let granted = if is_there { &mut grants.here } else { &mut grants.below };
            *granted = *granted | access;
        });
    }

    pub fn mark_private(&mut self, path: &Path) {
        self.0.update(path, |grants, is_there| grants.is_private |= is_there);
    }

    /// What is granted at `path`, before any deny.
    pub fn at(&self, path: &Path) -> Access {
        self.0.along(path).fold(Access::NONE, |above, grants| {
            if grants.is_private { grants.here } else { above | grants.here }
        })
    }

    pub fn at_or_below(&self, path: &Path) -> Access {
        self.at(path) | self.0.get(path).map_or(Access::NONE, |grants| grants.below)
    }

    /// The names in `directory` that lead to a grant.
    pub fn names_toward_grants(&self, directory: &Path) -> impl Iterator<Item = &OsStr> {
        self.0.names_in(directory)
    }

    /// The writable grants that hold `path`, innermost first.
    pub fn writable_above<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let above = path.parent().unwrap_or(Path::new(""));
        let levels: Vec<_> = self.0.along(above).collect();
        let each = above.ancestors().skip(above.iter().count() - levels.len()).zip(levels.into_iter().rev());
        each.filter(|(_, grants)| grants.here.has(Access::WRITE)).map(|(path, _)| path)
    }
}
