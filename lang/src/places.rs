//! Gives the symbolic anchors of path patterns, such as `.` and `~`, their absolute paths.
//!
//! The caller supplies the paths. Nothing here looks at the disk or the environment.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::path::Anchor;

/// The absolute paths that anchors stand for.
#[derive(Clone)]
pub struct Places {
    pub workspace: String,
    pub home: String,
    /// The git directories of the workspace.
    pub repository: Vec<String>,
    /// The values of the environment variables that `socket env "NAME"` can refer to.
    pub variables: BTreeMap<String, String>,
    /// With `None`, no program is installed.
    pub programs: Option<ProgramFinder>,
}

/// Returns the absolute paths that `program "NAME"` stands for.
pub type ProgramFinder = Arc<dyn Fn(&str) -> Vec<String> + Send + Sync>;

impl Places {
    /// Returns each path that `anchor` stands for, split into its components.
    pub fn paths_of(&self, anchor: &Anchor) -> Vec<Vec<String>> {
        let split =
            |path: &String| path.split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect();
        match anchor {
            Anchor::Root => vec![Vec::new()],
            Anchor::Workspace => vec![split(&self.workspace)],
            Anchor::Home => vec![split(&self.home)],
            Anchor::Repository => self.repository.iter().map(split).collect(),
            // A program that is not installed names a path that no other target does.
            Anchor::Program(name) => match self.programs.as_ref().map(|find| find(name)) {
                Some(paths) if !paths.is_empty() => paths.iter().map(split).collect(),
                _ => vec![vec![format!("$program {name}")]],
            },
            // An unset variable names a path that no other target does.
            Anchor::Variable(name) => {
                vec![self.variables.get(name).map_or_else(|| vec![format!("${name}")], split)]
            }
        }
    }
}
