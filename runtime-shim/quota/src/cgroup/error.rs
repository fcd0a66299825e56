//! Why a cgroup could not be had.
//!
//! Each message is a clause, which a caller puts into a sentence such as a limit's note in `doctor`.

use std::path::PathBuf;

/// Why a cgroup could not be made, entered or given a limit.
///
/// An I/O error is kept as its text, since one failure to find a parent is cloned for each limit.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CgroupError {
    #[error("no cgroup v2 file system is mounted")]
    NotMounted,
    #[error("cannot use the cgroup {}: {reason}", .parent.display())]
    UnusableParent { parent: PathBuf, reason: String },
    #[error("{error}; and systemd gave no scope: {refusal}")]
    NoScope { error: Box<Self>, refusal: String },
    #[error("cannot make a cgroup in {}: {reason}", .parent.display())]
    Create { parent: PathBuf, reason: String },
    #[error("the cgroup {} has no {controller} controller to pass down", .parent.display())]
    NoController { parent: PathBuf, controller: &'static str },
    #[error("cannot set it in {}: {reason}", .cgroup.display())]
    SetLimit { cgroup: PathBuf, reason: String },
    #[error("in {}: {reason}", .cgroup.display())]
    Visit { cgroup: PathBuf, reason: String },
}
