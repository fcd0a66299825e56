//! Makes an empty directory in the user's tree where a `private` or `cache` has none to mount on.
//!
//! It is removed again when no sandbox uses it. A sandbox can rename what is above it, so no link is
//! followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, unlinkat};
use rustix::io::Errno;

use crate::cache_entries::CacheEntries;
use crate::state::{open_directory, open_without_links};

/// The mount points that one sandbox uses. Dropping this removes those that it made, if no other uses them.
#[derive(Default)]
pub struct MountPoints {
    locked: Vec<File>,
    created: Vec<PathBuf>,
    pub in_caches: Vec<CacheEntries>,
}

impl MountPoints {
    /// Makes the directory at `path` if it is missing, and takes a shared lock on it. `path` has no link in
    /// it.
    pub fn create_and_lock(&mut self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|above| !above.exists()).collect();
        for directory in missing.into_iter().rev() {
            let (parent, name) = parent_and_name(directory)?;
            mkdirat(parent, name, Mode::from(0o777))?;
            self.created.push(directory.to_owned());
        }
        // The lock keeps another launch from removing the directory, which would detach this sandbox's mount.
        // The launch goes on even if the file system has no locks.
        if let Some(directory) = open(path)
            && directory.try_lock_shared().is_ok()
        {
            self.locked.push(directory);
        }
        Ok(())
    }
}

impl Drop for MountPoints {
    fn drop(&mut self) {
        for directory in self.locked.drain(..) {
            let _ = directory.unlock();
        }
        for path in self.created.iter().rev() {
            if let Some(_locked) = open(path).filter(|directory| directory.try_lock().is_ok()) {
                let _ = parent_and_name(path)
                    .and_then(|(parent, name)| unlinkat(parent, name, AtFlags::REMOVEDIR));
            }
        }
    }
}

fn open(directory: &Path) -> Option<File> {
    open_without_links(directory, OFlags::DIRECTORY, Mode::empty()).ok().map(File::from)
}

fn parent_and_name(path: &Path) -> Result<(OwnedFd, &OsStr), Errno> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open_directory(parent)?, name))
}
