//! Chooses the two directories that a policy's `~` and `.` stand for.

use std::path::{Path, PathBuf};

use crate::error::Error;

/// Returns the user's home, or a path that does not exist if there is none.
pub fn home() -> PathBuf {
    std::env::home_dir().filter(|home| home.is_absolute()).unwrap_or_else(|| "/nonexistent".into())
}

/// Returns the real path of `--workspace`, or else of the current directory unless that holds the home.
pub fn workspace(given: Option<&Path>) -> Result<PathBuf, Error> {
    let path = given.unwrap_or(Path::new("."));
    let refused = |reason: &dyn std::fmt::Display| {
        Error::Refused(format!("cannot use {} as the workspace: {reason}", path.display()))
    };
    let real = path.canonicalize().map_err(|error| refused(&error))?;
    if !real.is_dir() {
        return Err(refused(&"it is not a directory"));
    }
    if given.is_none() && aee_files::try_resolve(&home())?.path.starts_with(&real) {
        return Err(Error::Refused(format!(
            "the current directory, {}, holds your whole home, so it is not taken as the workspace; \
             change to a project's directory, or name one with --workspace DIR",
            real.display()
        )));
    }
    Ok(real)
}
