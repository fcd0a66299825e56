//! Finds the programs that a policy names, as the host sees them, and asks the host's git for its settings.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aee_confine::candidates;
use aee_files::Places;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// A sandbox can leave a named pipe in the repository, which git would wait on for ever.
const GIT_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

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

/// Returns what `git config --null` prints in `workspace`. It starts no thread, since init has not been forked yet.
pub fn git_config(git: &Path, workspace: &Path, arguments: &[&OsStr]) -> io::Result<String> {
    let mut child = Command::new(git)
        .args(["config", "--null"])
        .args(arguments)
        .current_dir(workspace)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
        .and_then(|handle| poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&GIT_TIMEOUT)));
    if ended != Ok(1) {
        child.kill()?;
        child.wait()?;
        return Err(io::Error::other("`git config` does not finish in the workspace"));
    }
    Ok(String::from_utf8_lossy(&child.wait_with_output()?.stdout).into_owned())
}
