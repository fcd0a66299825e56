//! The directories that a name's layers cover: the workspace, and its repository if that lies outside it.

use std::path::{Path, PathBuf};

use crate::store::{LockedName, Store};

#[derive(Clone)]
pub struct Area {
    pub root: PathBuf,
    /// Where the host's own directory can be seen while layers cover it.
    pub host: PathBuf,
    /// Its directory in each layer.
    pub tree: &'static str,
    /// Its work directory in the top layer, which an overlay needs.
    pub work: &'static str,
    pub is_repository: bool,
}

impl Area {
    /// How records name a path of this area: from the workspace, or in full if it is in the repository.
    pub fn key(&self, path: &Path) -> PathBuf {
        if self.is_repository { self.root.join(path) } else { path.to_owned() }
    }

    /// Those of `layers` that have a tree for it.
    pub fn layers<'a>(&self, store: &Store, layers: &'a [String]) -> Vec<&'a String> {
        layers.iter().filter(|id| !self.is_repository || store.layer(id).join(self.tree).is_dir()).collect()
    }
}

impl LockedName {
    /// In the order in which they are covered: a bare repository may hold its worktrees.
    pub fn areas(&self) -> Vec<Area> {
        let repository = self.stack.repository.as_ref().map(|root| Area {
            root: root.0.clone(),
            host: self.store.path.join("host-repository"),
            tree: "repository",
            work: "work-repository",
            is_repository: true,
        });
        let workspace = Area {
            root: self.stack.workspace.clone(),
            host: self.store.path.join("host"),
            tree: "tree",
            work: "work",
            is_repository: false,
        };
        repository.into_iter().chain([workspace]).collect()
    }
}
