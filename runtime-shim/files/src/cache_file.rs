//! Reads and replaces one entry of a `cache` from outside the sandbox.
//!
//! A sandbox may be changing the cache at the same time, so no link in it is followed, and an entry is always
//! replaced by a rename.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use aee_confine::{MountKind, MountStep};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::state::{label, open_directory};

pub struct CacheFile {
    directory: OwnedFd,
    name: OsString,
    /// This file lies beside the cache, out of any sandbox's reach. It holds what the entry was last made from.
    base: PathBuf,
}

impl CacheFile {
    /// Finds the entry that the sandbox sees at `inside`, and makes the directories above it.
    pub fn at(inside: &Path, steps: &[MountStep]) -> io::Result<Self> {
        let (parent, name) = inside.parent().zip(inside.file_name()).ok_or(Errno::INVAL)?;
        let parent = crate::try_resolve(parent)?.path;
        let cache = steps.iter().rev().find_map(|step| match &step.what {
            MountKind::Private { kept_at: Some(cache), .. } => {
                Some((cache, parent.strip_prefix(&step.path).ok()?))
            }
            _ => None,
        });
        let (cache, within) = cache.ok_or_else(|| io::Error::other("a grant or a deny covers the cache"))?;
        let mut directory = open_directory(cache)?;
        for name in within {
            // This removes a link or a file that a sandbox left in the way, and fails on a directory.
            let _ = fs::unlinkat(&directory, name, AtFlags::empty());
            fs::mkdirat(&directory, name, Mode::RWXU)
                .or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
            directory = fs::openat(
                &directory,
                name,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
        }
        let base = cache.with_added_extension(label(inside, within.join(name).as_os_str().as_bytes()));
        Ok(Self { directory, name: name.to_owned(), base })
    }

    /// Returns the contents of the entry, if it is a regular file of at most `limit` bytes.
    pub fn read(&self, limit: usize) -> Option<Vec<u8>> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&self.directory, &self.name, flags, Mode::empty()).ok()?);
        file.metadata().ok().filter(|found| found.is_file() && found.len() <= limit as u64)?;
        let mut bytes = Vec::new();
        file.take(limit as u64).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.replace(|temporary| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            File::from(fs::openat(&self.directory, temporary, flags, Mode::RUSR | Mode::WUSR)?)
                .write_all(bytes)
        })
    }

    /// Makes the entry a link to `target`. A directory that the sandbox has made and filled there stays.
    pub fn link(&self, target: &Path) -> io::Result<()> {
        if self.links_to(target)
            || fs::unlinkat(&self.directory, &self.name, AtFlags::REMOVEDIR) == Err(Errno::NOTEMPTY)
        {
            return Ok(());
        }
        self.replace(|temporary| Ok(fs::symlinkat(target, &self.directory, temporary)?))
    }

    pub fn remove_link(&self, target: &Path) -> io::Result<()> {
        if self.links_to(target) { self.remove() } else { Ok(()) }
    }

    pub fn remove(&self) -> io::Result<()> {
        match fs::unlinkat(&self.directory, &self.name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(Errno::ISDIR) => self.move_aside(),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Returns what the entry was last made from, which is nothing the first time.
    pub fn read_base(&self) -> Vec<u8> {
        std::fs::read(&self.base).unwrap_or_default()
    }

    pub fn write_base(&self, bytes: &[u8]) -> io::Result<()> {
        std::fs::write(&self.base, bytes)
    }

    /// Renames a directory that a sandbox left in a file's place, which would otherwise stop every later launch.
    fn move_aside(&self) -> io::Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let aside = Path::new(&self.name).with_added_extension(format!("aside-{}", now.as_nanos()));
        Ok(fs::renameat(&self.directory, &self.name, &self.directory, aside)?)
    }

    fn links_to(&self, target: &Path) -> bool {
        fs::readlinkat(&self.directory, &self.name, [])
            .is_ok_and(|found| found.as_bytes() == target.as_os_str().as_bytes())
    }

    fn replace(&self, make: impl FnOnce(&str) -> io::Result<()>) -> io::Result<()> {
        let temporary = format!(".aee-{}", std::process::id());
        let remove_temporary = || fs::unlinkat(&self.directory, &temporary, AtFlags::empty());
        let _ = remove_temporary();
        let rename = || fs::renameat(&self.directory, &temporary, &self.directory, &self.name);
        let made = make(&temporary).and_then(|()| match rename() {
            Err(Errno::ISDIR) => self.move_aside().and_then(|()| Ok(rename()?)),
            renamed => Ok(renamed?),
        });
        made.inspect_err(|_| _ = remove_temporary())
    }
}
