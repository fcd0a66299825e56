//! Stands in for /dev/shm, as far as `shm_open` and `sem_open` use it.
//!
//! Each name is a memory file that the broker holds. So it counts toward `limit memory`, and nothing is left of it after a kill.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::MutexGuard;

use aee_quota::{Shared, SharedFiles};
use rustix::fs::{self, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::caller::through;

const MAX_NAME_BYTES: usize = 255;
/// A smaller file, such as a semaphore, is not worth a descriptor once it has no name.
const LEAST_WATCHED_BYTES: u64 = 64 << 10;

pub struct SharedMemory(pub SharedFiles);

impl SharedMemory {
    pub fn open(&self, name: &OsStr, flags: OFlags, mode: Mode) -> Result<OwnedFd, Errno> {
        let mut shared = self.files()?;
        match shared.names.get(name) {
            Some(_) if flags.contains(OFlags::CREATE | OFlags::EXCL) => Err(Errno::EXIST),
            Some(file) => reopen(file, flags),
            None if flags.contains(OFlags::CREATE) => {
                let file = unnamed_file()?;
                let opened = reopen(&file, flags)?;
                fs::fchmod(&file, mode)?;
                insert(&mut shared, name, file).map(|()| opened)
            }
            None => Err(Errno::NOENT),
        }
    }

    pub fn link(&self, old: &OsStr, new: &OsStr) -> Result<(), Errno> {
        let mut shared = self.files()?;
        let file = shared.names.get(old).ok_or(Errno::NOENT)?.try_clone().map_err(crate::errno)?;
        if shared.names.contains_key(new) { Err(Errno::EXIST) } else { insert(&mut shared, new, file) }
    }

    pub fn unlink(&self, name: &OsStr) -> Result<(), Errno> {
        let mut shared = self.files()?;
        let file = shared.names.remove(name).ok_or(Errno::NOENT)?;
        if has_room(&shared)
            && file.metadata().is_ok_and(|found| found.len() >= LEAST_WATCHED_BYTES)
            && let Some(unlinked) = &mut shared.unlinked
        {
            unlinked.push(file);
        }
        Ok(())
    }

    fn files(&self) -> Result<MutexGuard<'_, Shared>, Errno> {
        self.0.lock().map_err(|_| Errno::IO)
    }
}

pub fn unnamed_file() -> Result<File, Errno> {
    fs::memfd_create("shm", MemfdFlags::CLOEXEC).map(File::from)
}

/// Each file takes one of the shim's descriptors, and most of those must stay free for the gateway.
fn has_room(shared: &Shared) -> bool {
    let count = shared.names.len() + shared.unlinked.as_ref().map_or(0, Vec::len);
    getrlimit(Resource::Nofile).current.is_none_or(|most| (count as u64) < most / 4)
}

fn insert(shared: &mut Shared, name: &OsStr, file: File) -> Result<(), Errno> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Errno::NAMETOOLONG);
    }
    if !has_room(shared) {
        return Err(Errno::NOSPC);
    }
    shared.names.insert(name.to_owned(), file);
    Ok(())
}

/// Gives the caller an offset and an access mode of its own.
fn reopen(file: &File, flags: OFlags) -> Result<OwnedFd, Errno> {
    let kept = flags & (OFlags::RWMODE | OFlags::TRUNC | OFlags::APPEND);
    fs::open(through(file), kept | OFlags::CLOEXEC, Mode::empty())
}
