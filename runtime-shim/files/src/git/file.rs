//! Recognises, by name alone, the files of git's whose content decides whether a write is harmless.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GitFile {
    Config,
    Index,
    RebaseSteps,
    RebaseStrategy,
    SequencerOptions,
    /// A `.git` that is a file, and names the git directory.
    Pointer,
    /// A linked worktree's `commondir`.
    CommonDirectory,
    /// A linked worktree's `gitdir`, which names its checkout.
    WayBack,
}

impl GitFile {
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

    /// Git writes and removes it in the course of everyday work.
    pub fn is_work_in_progress(self) -> bool {
        matches!(self, Self::Index | Self::RebaseSteps | Self::RebaseStrategy | Self::SequencerOptions)
    }
}
