//! Finds the programs that a policy names, as the host sees them.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use aee_confine::candidates;
use aee_files::Places;

/// Returns a word of a policy as a path, with a leading `./` or `~/` expanded.
pub fn anchored(word: &str, places: &Places) -> PathBuf {
    let under = |start, place: &Path| word.strip_prefix(start).map(|rest| place.join(rest));
    under("./", &places.workspace).or_else(|| under("~/", &places.home)).unwrap_or_else(|| word.into())
}

/// Returns the file that `name` would start with `search` as the `PATH`. Relative entries are skipped.
pub fn find(name: &Path, search: Option<&OsString>) -> Option<PathBuf> {
    let starts =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    candidates(name.as_os_str(), search).filter(|path| path.is_absolute()).find(starts)
}

/// Returns the caller's `PATH` without the directories that a sandbox in `workspace` could have filled.
pub fn search_outside(workspace: &Path) -> io::Result<OsString> {
    let mut outside = Vec::new();
    for folder in std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()) {
        if folder.is_absolute() && !aee_files::try_resolve(&folder)?.path.starts_with(workspace) {
            outside.push(folder);
        }
    }
    std::env::join_paths(outside).map_err(io::Error::other)
}
