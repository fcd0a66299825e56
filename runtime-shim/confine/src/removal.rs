//! Removes a sandbox's private directories, however deep they are and whatever modes it gave them.
//!
//! The tree is hostile, so the walk follows no link and does not recurse. What cannot be removed is left.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;

const LISTING: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// One of the directories between the top and the one that is open.
struct TreeLevel {
    /// The directory's device and inode.
    id: (u64, u64),
    /// The subdirectories that are left to remove. The last one may be the one that is being emptied.
    directories: Vec<CString>,
}

/// Removes `top` and everything under it. It follows no link, and keeps one directory open at a time.
pub fn remove_tree(top: &Path) {
    if let Ok(directory) = fs::open(top, LISTING, Mode::empty()) {
        let _ = empty_directory(directory);
        let _ = fs::rmdir(top);
    }
}

fn empty_directory(mut here: OwnedFd) -> Result<(), Errno> {
    let mut levels = vec![remove_files(&here)?];
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.directories.last() {
            match enter(&here, name) {
                Ok(below) => {
                    levels.push(remove_files(&below)?);
                    here = below;
                }
                Err(_) => drop(level.directories.pop()),
            }
            continue;
        }
        levels.pop();
        let Some(above) = levels.last_mut() else { break };
        here = fs::openat(&here, "..", LISTING, Mode::empty())?;
        // Another sandbox that can write here may have moved the directory.
        if id_of(&here)? != above.id {
            return Err(Errno::STALE);
        }
        if let Some(name) = above.directories.pop() {
            let _ = fs::unlinkat(&here, name, AtFlags::REMOVEDIR);
        }
    }
    Ok(())
}

/// Opens a subdirectory, after giving its owner full access. Go, for one, leaves the directories of its
/// modules read-only.
fn enter(above: &OwnedFd, name: &CStr) -> Result<OwnedFd, Errno> {
    let handle = fs::openat(above, name, LISTING | OFlags::PATH, Mode::empty())?;
    if !Mode::from_raw_mode(fs::fstat(&handle)?.st_mode).contains(Mode::RWXU) {
        fs::chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), Mode::RWXU)?;
    }
    fs::openat(handle, ".", LISTING, Mode::empty())
}

/// Unlinks each entry that it can. The rest are taken to be subdirectories.
fn remove_files(directory: &OwnedFd) -> Result<TreeLevel, Errno> {
    let entries = Dir::read_from(directory)?.map(|entry| entry.map(|entry| entry.file_name().to_owned()));
    let mut directories = entries.collect::<Result<Vec<_>, _>>()?;
    directories.retain(|name| {
        ![c".", c".."].contains(&name.as_c_str()) && fs::unlinkat(directory, name, AtFlags::empty()).is_err()
    });
    Ok(TreeLevel { id: id_of(directory)?, directories })
}

fn id_of(directory: impl AsFd) -> Result<(u64, u64), Errno> {
    fs::fstat(directory).map(|found| (found.st_dev, found.st_ino))
}
