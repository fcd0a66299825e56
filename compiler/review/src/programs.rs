//! Finds the user's programs on `PATH`. It never picks one inside the project, whose files are untrusted.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Returns a command for the first `name` on `PATH` that is not in `project`. The command gets a `PATH` that
/// does not lead there either.
pub fn command_outside(project: &Path, name: &str) -> Option<Command> {
    let is_outside = |directory: &PathBuf| {
        directory.is_absolute() && !directory.canonicalize().is_ok_and(|real| real.starts_with(project))
    };
    let directories: Vec<_> = std::env::split_paths(&std::env::var_os("PATH")?).filter(is_outside).collect();
    let program = directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file())?;
    let mut command = Command::new(program);
    command.env("PATH", std::env::join_paths(directories).ok()?);
    Some(command)
}
