//! Renames a directory under `--copy-on-write`.
//!
//! Unlike the kernel's rename, this is not atomic. After a failure it tries to move everything back.

use std::sync::Arc;

use aee_files::facts;
use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

use super::moves::LISTING;
use super::paths::DirectoryEntry;
use super::resolve::list;
use super::staging::times_of;

/// Moves a directory entry by entry, since an overlay in a user namespace cannot rename one of a lower layer.
pub fn move_by_parts(from: &DirectoryEntry, to: &DirectoryEntry) -> Result<(), Errno> {
    match fs::unlinkat(&to.directory, &to.name, AtFlags::REMOVEDIR) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(errno) => return Err(errno),
    }
    merge(from, to).inspect_err(|_| _ = merge(to, from))
}

fn merge(from: &DirectoryEntry, to: &DirectoryEntry) -> Result<(), Errno> {
    let mode = facts(&from.directory, &from.name)?.mode;
    let old = fs::openat(&from.directory, &from.name, LISTING, Mode::empty())?;
    let times = times_of(&old)?;
    match fs::mkdirat(&to.directory, &to.name, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno),
    }
    let new = fs::openat(&to.directory, &to.name, LISTING, Mode::empty())?;
    fs::fchmod(&old, Mode::from_raw_mode(mode) | Mode::RWXU)?;
    let old = Arc::new(old);
    let new = Arc::new(new);
    for (name, kind) in list(&old)? {
        match fs::renameat(&old, &name, &new, &name) {
            // A directory that cannot be written cannot get another parent either.
            Err(Errno::XDEV | Errno::NOTEMPTY | Errno::ACCESS) if kind.is_dir() => {
                merge(
                    &DirectoryEntry { directory: old.clone(), name: name.clone() },
                    &DirectoryEntry { directory: new.clone(), name },
                )?;
            }
            renamed => renamed?,
        }
    }
    fs::fchmod(&new, Mode::from_raw_mode(mode))?;
    fs::futimens(&new, &times)?;
    fs::unlinkat(&from.directory, &from.name, AtFlags::REMOVEDIR)
}
