//! Opens the directory that holds the signing key and the ledger.
//!
//! It is in aee's state directory, which every sandbox is denied whatever its rules grant. It is held by its
//! descriptor, so that no copy-on-write layer can show in its place.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, open, openat};

/// The directory of the ledger's entries.
pub const RUNS: &str = "runs";
const NAME: &str = "audit";

pub struct SigningStore(pub OwnedFd);

impl SigningStore {
    pub fn create(home: &Path) -> io::Result<Self> {
        aee_files::create_private(&aee_files::state_directory(home).join(NAME).join(RUNS))?;
        Self::open(home)
    }

    pub fn open(home: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(open(aee_files::state_directory(home).join(NAME), flags, Mode::empty())?))
    }

    /// Opens a file in it. One that `flags` creates has mode 0600.
    pub fn file(&self, path: &str, flags: OFlags) -> io::Result<File> {
        Ok(openat(&self.0, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
    }
}
