//! What `learn` is told of the files and system calls that its command uses.

use std::path::{Path, PathBuf};

use aee_plan::Access;

/// Hears what a trusted command does. It is told nothing that the policy's `deny` rules stop.
pub trait CallLearner: Send + Sync {
    fn file(&self, file_use: FileUse<'_>);
    /// Of a call that no rule allows. Returns whether to let it go on.
    fn call(&self, name: &str, request: &str) -> bool;
}

/// The use of a file of the host's.
pub struct FileUse<'a> {
    /// Has no link in it.
    pub path: &'a Path,
    /// Those that led there.
    pub links: &'a [PathBuf],
    pub need: FileNeed,
    pub is_new: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileNeed {
    /// Only to see it, as with `stat`.
    Look,
    Read,
    /// To change or remove what is there.
    Write,
    /// To write, whether or not something is there.
    Create,
    /// To make what is not there yet.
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
