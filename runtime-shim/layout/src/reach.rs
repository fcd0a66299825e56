//! Where the grants lie, so that a `**` is followed only where its rule could matter.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use aee_plan::Access;

#[derive(Default)]
struct Place {
    here: Access,
    below: Access,
    /// A directory of the sandbox's own, which hides the grants above it.
    own: bool,
}

#[derive(Default)]
pub struct Reach(HashMap<PathBuf, Place>);

impl Reach {
    pub fn everywhere() -> Self {
        let mut reach = Self::default();
        reach.own(Path::new("/"));
        reach.grant(Path::new("/"), Access::FILE | Access::SOCKET);
        reach
    }

    pub fn grant(&mut self, path: &Path, access: Access) {
        let place = self.0.entry(path.to_owned()).or_default();
        place.here = place.here | access;
        for above in path.ancestors().skip(1) {
            let place = self.0.entry(above.to_owned()).or_default();
            if place.below.has(access) {
                break;
            }
            place.below = place.below | access;
        }
    }

    pub fn own(&mut self, path: &Path) {
        self.0.entry(path.to_owned()).or_default().own = true;
    }

    /// What is granted at `path`, before any deny.
    pub fn at(&self, path: &Path) -> Access {
        let mut access = Access::NONE;
        for place in path.ancestors().filter_map(|above| self.0.get(above)) {
            access = access | place.here;
            if place.own {
                break;
            }
        }
        access
    }

    pub fn at_or_below(&self, path: &Path) -> Access {
        self.at(path) | self.0.get(path).map_or(Access::NONE, |place| place.below)
    }

    /// The names in `directory` that lead to a grant.
    pub fn ways_down<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a OsStr> {
        self.0.keys().filter(move |path| path.parent() == Some(directory)).filter_map(|path| path.file_name())
    }

    /// The writable grants that hold `path`, innermost first.
    pub fn writable_above<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        path.ancestors()
            .skip(1)
            .filter(|above| self.0.get(*above).is_some_and(|place| place.here.has(Access::WRITE)))
    }
}
