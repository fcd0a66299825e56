//! Defines what `learn` is told about the files and system calls that its command uses.

use std::path::{Path, PathBuf};

use aee_plan::Access;

/// Observes what a trusted command does. It is told nothing that the policy's `deny` rules stop.
pub trait CallLearner: Send + Sync {
    fn file(&self, file_use: FileUse<'_>);
    /// Notes a system call that no rule allows. Returns whether to let it continue.
    fn call(&self, name: &str, request: &str) -> bool;
}

/// One use of a file on the host.
pub struct FileUse<'a> {
    /// The file's path, with every symbolic link resolved.
    pub path: &'a Path,
    /// The symbolic links that were followed on the way to `path`.
    pub links: &'a [PathBuf],
    pub need: FileNeed,
    /// The file did not exist before this call.
    pub is_new: bool,
}

/// What a system call needs to do with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileNeed {
    /// The call only looks at the file, as `stat` does.
    Look,
    Read,
    /// The call changes or removes a file that exists.
    Write,
    /// The call writes the file, whether or not it exists.
    Create,
    /// The call makes a name that must not exist yet, as `mkdir` does.
    Make,
    Exec,
    Socket,
}

impl FileNeed {
    pub fn access(self) -> Access {
        match self {
            Self::Look | Self::Read => Access::READ,
            Self::Write | Self::Create | Self::Make => Access::WRITE,
            Self::Exec => Access::EXEC,
            Self::Socket => Access::SOCKET,
        }
    }
}
