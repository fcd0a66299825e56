//! Reads a sandbox's policy, at launch and again for each reload.

use std::path::{Path, PathBuf};

use aee_compiler::{Host, Launch, LoadError, hold_within, load_for_launch};
use aee_plan::Plan;
use aee_supervisor::{Isolation, Reloaded};

pub struct Loader {
    pub policies: Vec<PathBuf>,
    pub direct: bool,
    pub isolation: Isolation,
    pub within: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
}

impl Loader {
    pub fn load(&self) -> Result<Launch, LoadError> {
        let launch = load_for_launch(&self.policies, self.direct)?;
        let Some(ceiling) = &self.within else { return Ok(launch) };
        let unknown =
            |reason: String| LoadError::Ceiling { path: ceiling.clone(), reason, rendered: String::new() };
        let workspace = aee_supervisor::workspace(self.workspace.as_deref())
            .map_err(|error| unknown(error.to_string()))?;
        let mut places =
            aee_compiler::places(Some(&workspace)).map_err(|error| unknown(error.to_string()))?;
        let found = aee_files::Places::new(workspace, aee_supervisor::home());
        if found.repository.belongs {
            places.repository =
                found.repository.directories().iter().map(|path| path.to_string_lossy().into()).collect();
        }
        let reached =
            |plan: &Plan| aee_files::through_links(&plan.files, &found).map_err(|error| error.to_string());
        let resolve = |path: &Path| aee_files::resolve(path).path;
        hold_within(launch, ceiling, &Host { places, reached: &reached, resolve: &resolve })
    }

    pub fn reload(&self) -> Reloaded {
        let mut paths = self.policies.iter().chain(&self.within);
        if let Some(pipe) = paths.find(|path| path.exists() && !path.is_file() && !path.is_dir()) {
            return Reloaded {
                plan: Err(format!("{} is not a file that can be read again", pipe.display())),
                diagnostics: String::new(),
            };
        }
        match self.load() {
            Ok(launch) => Reloaded { plan: Ok((launch.plan, launch.controls)), diagnostics: launch.warnings },
            Err(error) => Reloaded { diagnostics: error.rendered().to_owned(), plan: Err(error.to_string()) },
        }
    }
}
