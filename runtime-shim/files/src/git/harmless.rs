//! Tells a harmless version of one of git's own files from one that would make git run something.
//!
//! This is the meaning of `unless harmless` and `if harmful`. What the old version already held is the
//! user's, and may stay.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::file::GitFile;
use super::judging::{Objection, SettingsHistory, Surroundings, plainly_joined};
use super::{config, index, object_id_bytes, rebase_steps, settings};
use crate::io_faults::IoFault;
use crate::places::Places;

const BUILT_IN_STRATEGIES: [&str; 7] = ["", "octopus", "ort", "ours", "recursive", "resolve", "subtree"];

impl GitFile {
    /// Whether the file ties a submodule, or a linked worktree other than the workspace, to its repository.
    /// Such a file goes when that checkout is removed.
    pub fn is_of_another_worktree(self, path: &Path, places: &Places) -> bool {
        let above = path.parent().unwrap_or(path);
        match self {
            Self::Pointer => above != places.workspace,
            _ => {
                above.parent().is_some_and(|all| all.ends_with("worktrees"))
                    && !places.repository.directories().iter().any(|own| own == above)
            }
        }
    }

    /// Judges replacing `old` by `new` at `path`, where `old` is `None` for a new file. Returns what the
    /// change adds to a configuration's history, or why it is harmful.
    pub fn judge(
        self,
        path: &Path,
        old: Option<&[u8]>,
        new: &[u8],
        around: &Surroundings<'_>,
    ) -> Result<SettingsHistory, Objection> {
        let directory = path.parent().unwrap_or(path);
        let is_new_worktree = || {
            directory.parent().is_some_and(|above| above.ends_with("worktrees"))
                && (around.is_fresh)(directory)
        };
        let demand = |holds: bool, otherwise: Objection| if holds { Ok(()) } else { Err(otherwise) };
        match self {
            _ if old == Some(new) => Ok(()),
            Self::Config => return settings::judge(path, old.unwrap_or_default(), new, around),
            Self::Index => judge_index(directory, old.unwrap_or_default(), new, around),
            Self::RebaseSteps | Self::RebaseStrategy | Self::SequencerOptions => {
                let known = self.commands(old.unwrap_or_default()).unwrap_or_default();
                let commands = self.commands(new).ok_or(Objection::MalformedOptions)?;
                match commands.difference(&known).next() {
                    Some(command) => Err(Objection::RunsCommand(command.clone())),
                    None => Ok(()),
                }
            }
            Self::Pointer => demand(
                (directory != around.places.workspace || old.is_none())
                    && points_at_a_protected_directory(directory, new, around)?,
                Objection::UnprotectedGitDirectory,
            ),
            Self::CommonDirectory => {
                demand(is_new_worktree() && new == b"../..\n", Objection::OtherConfiguration)
            }
            Self::WayBack => demand(
                is_new_worktree() && new.trim_ascii_end().ends_with(b"/.git"),
                Objection::OtherCheckout,
            ),
        }
        .map(|()| SettingsHistory::default())
    }

    /// Returns the commands that git would run on `--continue`, or `None` if the file cannot be parsed.
    fn commands(self, bytes: &[u8]) -> Option<HashSet<String>> {
        let text = String::from_utf8_lossy(bytes);
        let strategy = |name: &str| {
            (!BUILT_IN_STRATEGIES.contains(&name.trim())).then(|| format!("git-merge-{}", name.trim()))
        };
        Some(match self {
            Self::RebaseStrategy => strategy(&text).into_iter().collect(),
            Self::SequencerOptions => {
                let (entries, is_understood) = config::parse(&text);
                let named = entries.iter().filter(|entry| entry.key == "options.strategy");
                is_understood.then(|| named.filter_map(|entry| strategy(&entry.value)).collect())?
            }
            _ => rebase_steps::commands(&text),
        })
    }
}

/// Whether `path` is one of the sample hooks, which `git init` copies and git never runs.
pub fn is_sample_hook(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "sample")
        && path.parent().is_some_and(|above| above.ends_with("hooks"))
}

/// Refuses a new submodule whose configuration no rule protects. `git status` runs in each submodule that an
/// index names, and obeys its configuration.
fn judge_index(gitdir: &Path, old: &[u8], new: &[u8], around: &Surroundings<'_>) -> Result<(), Objection> {
    // Git takes no file without this signature for an index, and the file of a branch can be called `index`
    // too.
    if !new.starts_with(b"DIRC") {
        return Ok(());
    }
    let hash_bytes = object_id_bytes(gitdir)?;
    let named = index::submodules(new, hash_bytes).ok_or(Objection::MalformedIndex)?;
    let is_protected = |name: &&Vec<u8>| {
        let name = Path::new(OsStr::from_bytes(name));
        // An entry of a split index that has no name takes one from the other half.
        !name.as_os_str().is_empty()
            && name.components().all(|part| matches!(part, Component::Normal(_)))
            && around.rules.protects_repository(&around.places.workspace.join(name).join(".git"))
    };
    let mut unprotected = named.iter().filter(|name| !is_protected(name)).peekable();
    let known = unprotected.peek().and_then(|_| index::submodules(old, hash_bytes)).unwrap_or_default();
    match unprotected.find(|name| !known.contains(*name)) {
        Some(name) => Err(Objection::UnprotectedSubmodule(String::from_utf8_lossy(name).into_owned())),
        None => Ok(()),
    }
}

/// Whether a `.git` file with the content `pointer` names a protected git directory. That must be a
/// submodule's or a linked worktree's, in a repository that cannot be swapped for another later.
fn points_at_a_protected_directory(
    checkout: &Path,
    pointer: &[u8],
    around: &Surroundings<'_>,
) -> Result<bool, IoFault> {
    let named = pointer.strip_prefix(b"gitdir: ").map(|named| named.strip_suffix(b"\n").unwrap_or(named));
    let Some(named) = named.filter(|named| !named.iter().any(u8::is_ascii_control)) else { return Ok(false) };
    let Some(gitdir) = plainly_joined(checkout, named)? else { return Ok(false) };
    let stays = |top: &Path| {
        around.places.repository.directories().iter().any(|own| own == top)
            || (top.ends_with(".git") && top.parent().is_some_and(|above| checkout.starts_with(above)))
            || (!(around.is_fresh)(top)
                && top.join("config").is_file()
                && around.rules.protects_repository(top))
    };
    let mut parts =
        gitdir.ancestors().skip(1).filter(|above| above.ends_with("modules") || above.ends_with("worktrees"));
    Ok(around.rules.protects_repository(&gitdir) && parts.any(|above| above.parent().is_some_and(stays)))
}
