//! Recognises, by name alone, the files of git's whose content decides whether a write is harmless.

use std::path::Path;

/// A file that can make git run a command, or send it to another repository.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GitFile {
    /// A `config` or `config.worktree`.
    Config,
    /// The `index`, or the shared half of a split index.
    Index,
    /// A rebase's `git-rebase-todo`.
    RebaseSteps,
    /// The file that names a rebase's merge strategy.
    RebaseStrategy,
    /// The `opts` of an unfinished cherry-pick or revert.
    SequencerOptions,
    /// A `.git` that is a file, and names the git directory.
    Pointer,
    /// A linked worktree's `commondir`.
    CommonDirectory,
    /// A linked worktree's `gitdir`, which names its checkout.
    WayBack,
}

impl GitFile {
    /// Tells the kind of file from the last name of `path`, in any case.
    pub fn at(path: &Path) -> Option<Self> {
        Some(match path.file_name()?.to_str()?.to_ascii_lowercase().as_str() {
            "config" | "config.worktree" => Self::Config,
            "index" => Self::Index,
            name if name.starts_with("sharedindex.") => Self::Index,
            "git-rebase-todo" => Self::RebaseSteps,
            "strategy" => Self::RebaseStrategy,
            "opts" => Self::SequencerOptions,
            ".git" => Self::Pointer,
            "commondir" => Self::CommonDirectory,
            "gitdir" => Self::WayBack,
            _ => return None,
        })
    }

    /// Whether git writes and removes this file in the course of everyday work.
    pub fn is_work_in_progress(self) -> bool {
        matches!(self, Self::Index | Self::RebaseSteps | Self::RebaseStrategy | Self::SequencerOptions)
    }
}
