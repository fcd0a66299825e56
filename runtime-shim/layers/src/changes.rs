//! One difference between a name's layers and the host, as `changes` lists it and `apply` makes it.

use std::fs::Metadata;
use std::path::PathBuf;

pub const WHOLE_OR_NOTHING: &str = "a repository is applied whole or not at all";

#[derive(Clone, Copy, PartialEq)]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

pub struct Change {
    /// From the workspace, or in full if it is in a repository outside that.
    pub path: PathBuf,
    /// Where the host's own file can be seen.
    pub(crate) on_host: PathBuf,
    /// The outermost git directory that it is part of.
    pub(crate) repository: Option<PathBuf>,
    pub(crate) old: Option<Metadata>,
    pub(crate) new: Option<Metadata>,
    /// Why `apply` refuses it.
    pub refusal: Option<String>,
}

impl Change {
    pub fn kind(&self) -> ChangeKind {
        match (&self.old, &self.new) {
            (_, None) => ChangeKind::Deleted,
            (None, _) => ChangeKind::Added,
            _ => ChangeKind::Modified,
        }
    }

    pub fn is_refused_with_its_repository(&self) -> bool {
        self.refusal.as_ref().is_some_and(|why| why.starts_with(WHOLE_OR_NOTHING))
    }

    /// What it is afterwards, or else what it was.
    pub fn file_type(&self) -> &'static str {
        match self.new.as_ref().or(self.old.as_ref()) {
            Some(found) if found.is_dir() => "directory",
            Some(found) if found.is_symlink() => "link",
            _ => "file",
        }
    }
}
