//! The types in which a path's resolution is asked for and returned.
//!
//! Their descriptors stay with the files that were found. Their paths and metadata are as of the lookup.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use aee_files::{FileFacts, facts};
use rustix::fs::FileType;
use rustix::io::Errno;

/// How the last component of a path is resolved.
#[derive(Clone, Copy, PartialEq)]
pub enum LastComponent {
    Follow,
    /// A link there is not followed, unless a slash comes after it.
    NoFollow,
    /// A file may be created there. The flag says whether a link is followed.
    Create(bool),
    /// The call is about the name itself. These are its errors for `.`, `..` and `/`.
    Entry([Errno; 3]),
}

impl LastComponent {
    pub fn following(follows: bool) -> Self {
        if follows { Self::Follow } else { Self::NoFollow }
    }
}

/// An open file, usually with `O_PATH`, and its metadata at the time when it was opened.
pub struct FileHandle {
    pub fd: OwnedFd,
    pub facts: FileFacts,
}

impl FileHandle {
    pub fn new(fd: OwnedFd) -> Result<Self, Errno> {
        facts(&fd, "").map(|facts| Self { fd, facts })
    }

    /// Returns the descriptor's name in `FileBroker::descriptors`.
    pub fn fd_name(&self) -> String {
        self.fd.as_raw_fd().to_string()
    }
}

/// A name in an open directory, for the `*at` calls. Nothing need exist at it.
pub struct DirectoryEntry {
    pub directory: Arc<OwnedFd>,
    /// This includes the slash that followed the name, if one did.
    pub name: OsString,
}

/// What a path or a descriptor of the caller's led to.
#[derive(Default)]
pub struct ResolvedPath {
    /// The path with no link in it. It is relative for a file that never had a path, such as a pipe.
    pub path: PathBuf,
    /// This is `None` if nothing exists at the path.
    pub file: Option<FileHandle>,
    /// This is `None` if the path ended in no plain name.
    pub entry: Option<DirectoryEntry>,
    /// The file's other paths, one through each link that was followed.
    pub spellings: Vec<PathBuf>,
    /// Whether the path ended in a slash.
    pub wants_directory: bool,
    /// A descriptor led here, or a link of procfs that stands for one.
    pub is_by_descriptor: bool,
    /// The name in `path` has been removed.
    pub is_deleted: bool,
    /// The sandbox has another file, or none, at `path`.
    pub is_out_of_view: bool,
    /// The error that the last component causes. Only `find_for_renaming` returns a result that has one.
    pub error: Option<Errno>,
}

impl ResolvedPath {
    pub fn existing_file(&self) -> Result<&FileHandle, Errno> {
        self.file.as_ref().ok_or(Errno::NOENT)
    }

    pub fn directory_entry(&self) -> Result<&DirectoryEntry, Errno> {
        self.entry.as_ref().ok_or(Errno::NOENT)
    }

    pub fn is(&self, kind: FileType) -> bool {
        self.file.as_ref().is_some_and(|file| file.facts.kind == kind)
    }
}
