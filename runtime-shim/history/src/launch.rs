//! Says which commits the workspace's repositories had at the launch, so that a fetch can name them to a server.
//!
//! An earlier sandbox may have put any text in a ref. So an ID counts only if there is a commit with that hash.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::History;
use crate::objects::is_object_id;
use crate::refs::{self, read_small};

const MAX_REPOSITORIES: usize = 1_000;
/// This many commits are listed for each repository besides those of its refs, the nearest first.
const MAX_ANCESTORS: usize = 2_000;

/// Where the refs of the workspace and of its submodules stood, and where their histories were cut off.
pub struct LaunchRefs {
    history: Arc<History>,
    repositories: Vec<(PathBuf, Vec<String>)>,
}

impl LaunchRefs {
    /// Reads them now. No git is run, so a reftable is left out, and so is whatever cannot be read.
    pub fn read(history: Arc<History>) -> Self {
        let mut repositories = Vec::new();
        let mut waiting = Vec::from_iter(history.places.repository.directories().last().cloned());
        for _ in 0..MAX_REPOSITORIES {
            let Some(directory) = waiting.pop() else { break };
            let is_repository = directory.join("HEAD").is_file();
            // A submodule's name may have slashes in it.
            let below =
                std::fs::read_dir(if is_repository { directory.join("modules") } else { directory.clone() });
            waiting.extend(below.into_iter().flatten().flatten().map(|entry| entry.path()));
            if is_repository {
                let refs =
                    refs::read(&directory, || Err(io::ErrorKind::Unsupported.into())).unwrap_or_default();
                let shallow = read_small(&directory.join("shallow")).unwrap_or_default();
                let mut ids = Vec::from_iter(refs.into_values().map(|found| found.id));
                ids.extend(
                    String::from_utf8_lossy(&shallow)
                        .lines()
                        .filter(|id| is_object_id(id))
                        .map(str::to_owned),
                );
                repositories.push((directory, ids));
            }
        }
        Self { history, repositories }
    }

    /// Returns those commits and their nearest ancestors. This runs git, and gives none where that fails.
    pub fn commits(&self) -> HashSet<String> {
        let mut commits = HashSet::new();
        for (gitdir, tips) in &self.repositories {
            let Ok(mut objects) = self.history.objects(gitdir) else { continue };
            let mut waiting = VecDeque::from(tips.clone());
            let mut seen = HashSet::new();
            while let Some(id) = waiting.pop_front().filter(|_| seen.len() < tips.len() + MAX_ANCESTORS) {
                if let Some(parents) = seen.insert(id.clone()).then(|| objects.parents(&id)).flatten() {
                    waiting.extend(parents);
                    commits.insert(id);
                }
            }
        }
        commits
    }
}
