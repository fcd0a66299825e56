//! Stands in for /dev/shm, as far as `shm_open` and `sem_open` use it.
//!
//! Each name is a memory file that the broker holds. So it counts toward `limit memory`, and nothing is left of it after a kill.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::MutexGuard;

use aee_quota::SharedFiles;
use rustix::fs::{self, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::caller::through;

const MAX_NAME_BYTES: usize = 255;

type Names = HashMap<OsString, File>;

pub struct SharedMemory(pub SharedFiles);

impl SharedMemory {
    pub fn open(&self, name: &OsStr, flags: OFlags, mode: Mode) -> Result<OwnedFd, Errno> {
        let mut names = self.names()?;
        match names.get(name) {
            Some(_) if flags.contains(OFlags::CREATE | OFlags::EXCL) => Err(Errno::EXIST),
            Some(file) => reopen(file, flags),
            None if flags.contains(OFlags::CREATE) => {
                let file = unnamed_file()?;
                let opened = reopen(&file, flags)?;
                fs::fchmod(&file, mode)?;
                insert(&mut names, name, file).map(|()| opened)
            }
            None => Err(Errno::NOENT),
        }
    }

    pub fn link(&self, old: &OsStr, new: &OsStr) -> Result<(), Errno> {
        let mut names = self.names()?;
        let file = names.get(old).ok_or(Errno::NOENT)?.try_clone().map_err(crate::errno)?;
        if names.contains_key(new) { Err(Errno::EXIST) } else { insert(&mut names, new, file) }
    }

    pub fn unlink(&self, name: &OsStr) -> Result<(), Errno> {
        self.names()?.remove(name).map(drop).ok_or(Errno::NOENT)
    }

    fn names(&self) -> Result<MutexGuard<'_, Names>, Errno> {
        self.0.lock().map_err(|_| Errno::IO)
    }
}

pub fn unnamed_file() -> Result<File, Errno> {
    fs::memfd_create("shm", MemfdFlags::CLOEXEC).map(File::from)
}

/// Each name takes one of the shim's descriptors, and most of those must stay free for the gateway.
fn insert(names: &mut Names, name: &OsStr, file: File) -> Result<(), Errno> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Errno::NAMETOOLONG);
    }
    if getrlimit(Resource::Nofile).current.is_some_and(|most| names.len() as u64 >= most / 4) {
        return Err(Errno::NOSPC);
    }
    names.insert(name.to_owned(), file);
    Ok(())
}

/// Gives the caller an offset and an access mode of its own.
fn reopen(file: &File, flags: OFlags) -> Result<OwnedFd, Errno> {
    let kept = flags & (OFlags::RWMODE | OFlags::TRUNC | OFlags::APPEND);
    fs::open(through(file), kept | OFlags::CLOEXEC, Mode::empty())
}
