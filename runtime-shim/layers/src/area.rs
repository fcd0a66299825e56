//! Describes the directories that a name's layers cover: the workspace, and its repository if that lies
//! outside it. Each is an area, with an overlay of its own.

use std::path::{Path, PathBuf};

use crate::store::{LockedName, Store};

/// One directory that is covered by an overlay.
#[derive(Clone)]
pub struct Area {
    pub root: PathBuf,
    /// The bind mount that shows the host's own directory while layers cover `root`.
    pub host: PathBuf,
    /// The name of the area's directory in each layer.
    pub tree: &'static str,
    /// The name of the overlay's work directory in the top layer.
    pub work: &'static str,
    pub is_repository: bool,
}

impl Area {
    /// Returns the name that records use for a path of this area: relative to the workspace, or absolute if
    /// it is in the repository.
    pub fn key(&self, path: &Path) -> PathBuf {
        if self.is_repository { self.root.join(path) } else { path.to_owned() }
    }

    /// Returns those of `layers` that have a directory for this area.
    pub fn layers<'a>(&self, store: &Store, layers: &'a [String]) -> Vec<&'a String> {
        layers.iter().filter(|id| !self.is_repository || store.layer(id).join(self.tree).is_dir()).collect()
    }
}

impl LockedName {
    /// Returns the areas in the order in which they are mounted. The repository is first, since a bare one
    /// may hold its worktrees.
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
