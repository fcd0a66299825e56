//! An open directory of a tree that a sandbox can change.
//!
//! Entries are reached through its descriptor, so no link that the sandbox swaps in can lead elsewhere.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat, seek};
use rustix::io::Errno;

use crate::attributes::copy_metadata_to;
use crate::{Error, PathContext, Result, lstat, names_in};

/// A walk of a deeper tree could run out of stack or descriptors.
const MAX_DEPTH: usize = 500;
const CAREFULLY: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub struct Directory {
    file: File,
    /// Where the sandbox sees it.
    pub shown: PathBuf,
    depth: usize,
}

impl Directory {
    pub fn open(path: &Path, shown: &Path) -> Result<Self> {
        Ok(Self { file: File::open(path).at("open", path)?, shown: shown.to_owned(), depth: 0 })
    }

    pub fn enter(&self, name: &OsStr) -> Result<Self> {
        let shown = self.shown.join(name);
        if self.depth >= MAX_DEPTH {
            return Err(Error(format!("{} is more than {MAX_DEPTH} directories deep", shown.display())));
        }
        let opened =
            openat(&self.file, name, CAREFULLY | OFlags::DIRECTORY, Mode::empty()).at("open", &shown)?;
        Ok(Self { file: opened.into(), shown, depth: self.depth + 1 })
    }

    /// Returns a path of the entry `name`, in which only that name can be a link.
    pub fn path_of(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.file.as_raw_fd())).join(name)
    }

    pub fn own_path(&self) -> PathBuf {
        self.path_of(".")
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.file.metadata().at("look at", &self.shown)
    }

    pub fn names(&self) -> Result<Vec<OsString>> {
        names_in(&self.own_path())
    }

    pub fn look_at(&self, name: &OsStr) -> Result<Option<Metadata>> {
        lstat(&self.path_of(name))
    }

    pub fn make_directory(&self, name: &OsStr) -> Result<Self> {
        rustix::fs::mkdirat(&self.file, name, Mode::RWXU).at("create", &self.shown.join(name))?;
        self.enter(name)
    }

    pub fn copy_metadata_from(&self, original: &Self) -> Result<()> {
        copy_metadata_to(&self.file, &self.own_path(), &original.own_path(), &original.metadata()?)
    }

    /// Copies the link or regular file `name` from `source` to `new_name`, which must be free, and returns the
    /// copy if it is a file.
    pub fn copy_from(&self, source: &Self, name: &OsStr, new_name: &OsStr) -> Result<Option<File>> {
        let shown = self.shown.join(name);
        let original = match openat(&source.file, name, CAREFULLY, Mode::empty()) {
            Err(Errno::LOOP) => {
                let target = source.path_of(name).read_link().at("read", &shown)?;
                return rustix::fs::symlinkat(target, &self.file, new_name).at("copy", &shown).map(|()| None);
            }
            opened => File::from(opened.at("open", &shown)?),
        };
        let model = original.metadata().at("look at", &shown)?;
        let flags = CAREFULLY | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let copy =
            File::from(openat(&self.file, new_name, flags, Mode::RUSR | Mode::WUSR).at("copy", &shown)?);
        copy_content(&original, &copy, model.len()).at("copy", &shown)?;
        copy_metadata_to(&copy, &self.path_of(new_name), &source.path_of(name), &model).map(|()| Some(copy))
    }
}

/// Copies the first `length` bytes, and leaves holes as holes.
fn copy_content(mut from: &File, mut to: &File, length: u64) -> io::Result<()> {
    let mut offset = 0;
    while offset < length {
        let start = match seek(from, rustix::fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            found => found?,
        };
        offset = seek(from, rustix::fs::SeekFrom::Hole(start))?;
        from.seek(SeekFrom::Start(start)).and(to.seek(SeekFrom::Start(start)))?;
        io::copy(&mut from.take(offset - start), &mut to)?;
    }
    to.set_len(length)
}
