//! Reads a sandbox's policy, and holds it to its ceiling.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use aee_load::{HostFilesystem, Launch, LoadError, hold_within, load_for_launch};
use aee_plan::Plan;
use aee_supervisor::Isolation;

/// The arguments that determine which plan a sandbox gets.
pub struct Loader {
    pub policies: Vec<PathBuf>,
    pub direct: bool,
    pub isolation: Isolation,
    pub within: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
}

impl Loader {
    /// Compiles the policies and, under `--within`, checks them against that ceiling.
    pub fn load(&self) -> Result<Launch, LoadError> {
        self.hold_within_ceiling(load_for_launch(&self.policies, self.direct)?)
    }

    pub fn hold_within_ceiling(&self, launch: Launch) -> Result<Launch, LoadError> {
        let Some(ceiling) = &self.within else { return Ok(launch) };
        let unknown =
            |reason: String| LoadError::Ceiling { path: ceiling.clone(), reason, rendered: String::new() };
        let workspace = aee_supervisor::workspace(self.workspace.as_deref())
            .map_err(|error| unknown(error.to_string()))?;
        let mut places = aee_load::places(Some(&workspace)).map_err(|error| unknown(error.to_string()))?;
        let found = aee_files::Places::new(workspace, aee_supervisor::home());
        found.repository.check().map_err(|fault| unknown(fault.to_string()))?;
        if found.repository.belongs {
            places.repository =
                found.repository.directories().iter().map(|path| path.to_string_lossy().into()).collect();
        }
        let reached = |plan: &Plan| {
            aee_files::through_links(&plan.files, &found)
                .map_err(|error| aee_load::UnresolvedLinks(error.to_string()))
        };
        let fault = OnceCell::new();
        let resolve = |path: &Path| {
            let resolved = aee_files::resolve(path);
            if let Some(first) = resolved.fault {
                fault.get_or_init(|| first);
            }
            resolved.path
        };
        let held =
            hold_within(launch, ceiling, &HostFilesystem { places, reached: &reached, resolve: &resolve })?;
        // A link that could not be read may lead outside the ceiling.
        fault.get().map_or(Ok(held), |fault| Err(unknown(fault.to_string())))
    }
}
