//! Recognises the files of procfs that the kernel would open for the broker, and not for its caller.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aee_files::facts;
use rustix::fs;
use rustix::io::Errno;

use super::paths::FileHandle;
use crate::procfs::procfs_root;

/// What procfs shows of the broker to any process. The broker itself could open all of it.
const PUBLIC_ENTRIES: [&str; 10] =
    ["task", "stat", "statm", "status", "cmdline", "comm", "cgroup", "limits", "mounts", "mountinfo"];

pub fn is_of_procfs(file: &FileHandle) -> bool {
    file.facts.may_be_virtual && fs::fstatfs(&file.fd).is_ok_and(|found| found.f_type == fs::PROC_SUPER_MAGIC)
}

/// Splits a path under `/proc/ID` into the ID and the rest.
pub fn process_of(path: &Path) -> Option<(u32, &Path)> {
    let mut names = path.strip_prefix("/proc").ok()?.iter();
    Some((names.next()?.to_str()?.parse().ok()?, names.as_path()))
}

/// Returns whether `path` is a private entry of one of the broker's own threads.
pub fn is_the_brokers_own(path: &Path) -> bool {
    let is_public = |name: &OsStr| {
        PUBLIC_ENTRIES.iter().any(|public| name == *public) || name.as_bytes().iter().all(u8::is_ascii_digit)
    };
    process_of(path).is_some_and(|(id, rest)| {
        let own_thread = || facts(procfs_root()?, format!("self/task/{id}"));
        !rest.iter().all(is_public) && !rest.starts_with("net") && !matches!(own_thread(), Err(Errno::NOENT))
    })
}

/// Returns whether `path` is in `/proc`, and belongs to no process.
pub fn is_machine_setting(path: &Path) -> bool {
    path.starts_with("/proc") && process_of(path).is_none()
}
