//! One difference between a name's layers and the host, as `changes` lists it and `apply` makes it.

use std::fs::Metadata;
use std::path::PathBuf;

/// This starts the refusal of a change that is refused only along with the rest of its repository.
pub const WHOLE_OR_NOTHING: &str = "a repository is applied whole or not at all";

/// What a change does to its path.
#[derive(Clone, Copy, PartialEq)]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

/// A change to one path.
pub struct Change {
    /// The path relative to the workspace, or absolute if it is in a repository outside that.
    pub path: PathBuf,
    /// The path at which the host's own file can be seen while the layers are mounted.
    pub(crate) on_host: PathBuf,
    /// The outermost git directory that it is part of.
    pub(crate) repository: Option<PathBuf>,
    /// The metadata of the host's file, if there is one.
    pub(crate) old: Option<Metadata>,
    /// The metadata of the file that the layers show, if there is one.
    pub(crate) new: Option<Metadata>,
    /// Why `apply` refuses the change, if it does.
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

    /// Whether it is refused only because its repository cannot be applied whole.
    pub fn is_refused_with_its_repository(&self) -> bool {
        self.refusal.as_ref().is_some_and(|why| why.starts_with(WHOLE_OR_NOTHING))
    }

    /// Returns a word for the type of file that the path has afterwards, or had before if it is deleted.
    pub fn file_type(&self) -> &'static str {
        match self.new.as_ref().or(self.old.as_ref()) {
            Some(found) if found.is_dir() => "directory",
            Some(found) if found.is_symlink() => "link",
            _ => "file",
        }
    }
}
