//! A directory of the host's that holds what a sandbox without mounts would otherwise have on a tmpfs.
//!
//! It is locked for as long as the shim or its init lives. If both are killed, the next launch removes it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aee_confine::remove_tree;
use rustix::fs::{Mode, OFlags};

use crate::state::open_without_links;

const PREFIX: &str = ".aee-";
/// A scratch directory gets the sticky bit once it is locked, which also tells it from any directory of the
/// user's.
const LOCKED_MODE: u32 = 0o1700;
const STICKY_AND_PERMISSIONS: u32 = 0o1777;

/// A locked scratch directory, which is removed when this is dropped.
pub struct Scratch {
    pub path: PathBuf,
    _lock: File,
    last_number: usize,
}

impl Scratch {
    /// Makes a scratch directory in `above`, which has no link in it, and first removes abandoned ones there.
    pub fn new(above: &Path) -> io::Result<Self> {
        remove_abandoned(above);
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).rand_bytes(8).permissions(PermissionsExt::from_mode(0o700));
        let directory = builder.tempdir_in(above)?;
        let lock = File::open(directory.path())?;
        // The lock also keeps systemd-tmpfiles from clearing the directory out. If it cannot be locked it
        // stays unmarked, so that no launch takes it for abandoned.
        if lock.lock_shared().is_ok() {
            lock.set_permissions(PermissionsExt::from_mode(LOCKED_MODE))?;
        }
        Ok(Self { path: directory.keep(), _lock: lock, last_number: 0 })
    }

    /// Returns a path in the directory that has not been used.
    pub(super) fn unused_path(&mut self) -> PathBuf {
        self.last_number += 1;
        self.path.join(self.last_number.to_string())
    }
}

fn remove_abandoned(above: &Path) {
    let entries = std::fs::read_dir(above).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())) {
        let path = entry.path();
        let Ok(directory) = open_without_links(&path, OFlags::DIRECTORY, Mode::empty()).map(File::from)
        else {
            continue;
        };
        let is_ours = directory.metadata().is_ok_and(|found| {
            found.uid() == rustix::process::geteuid().as_raw()
                && found.mode() & STICKY_AND_PERMISSIONS == LOCKED_MODE
        });
        if is_ours && directory.try_lock().is_ok() {
            remove_tree(&path);
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.path.exists() {
            remove_tree(&self.path);
        }
    }
}
