//! Appends to a log that is a regular file, and follows it by name: after a rotation, records go to the new
//! file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, fstat, openat2, renameat, statat};

/// An open log, with what is needed to notice that it was rotated and to open its successor.
pub struct LogFile {
    /// The root directory as it was at the launch. No copy-on-write layer shows through it.
    root: OwnedFd,
    /// The log's path, relative to `root` and free of symbolic links.
    path: PathBuf,
    file: File,
    /// The device and inode of `file`.
    identity: (u64, u64),
    /// Past this size the file gets `.1` added to its name, and a new one is begun.
    max_bytes: Option<u64>,
}

impl LogFile {
    /// Opens the absolute `path`. No link in it is followed, now or later, since a sandbox could have planted
    /// one.
    pub fn open(path: &Path, max_bytes: Option<u64>) -> io::Result<Self> {
        let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = path.strip_prefix("/").unwrap_or(path).to_owned();
        let (file, found) = open_for_appending(&root, &path)?;
        Ok(Self { root, path, file, identity: (found.dev(), found.ino()), max_bytes })
    }

    pub fn has_other_hard_links(&self) -> bool {
        fstat(&self.file).is_ok_and(|found| found.st_nlink > 1)
    }

    /// Returns the file's size, or `None` if its path leads to another file or to none.
    pub(crate) fn size(&self) -> Option<u64> {
        let named = statat(&self.root, &self.path, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        ((named.st_dev, named.st_ino) == self.identity).then_some(named.st_size.cast_unsigned())
    }

    /// Reopens the path if the file was rotated, and rotates it first if it is over `max_bytes`. Returns the
    /// size of the file that is then open, and whether that is another file.
    pub(crate) fn follow(&mut self) -> io::Result<(u64, bool)> {
        match self.size() {
            Some(size) if self.max_bytes.is_none_or(|most| size <= most) => return Ok((size, false)),
            Some(_) => renameat(&self.root, &self.path, &self.root, self.path.with_added_extension("1"))?,
            None => {}
        }
        let (file, found) = open_for_appending(&self.root, &self.path)?;
        // The new file could be a hard link that a sandbox made to a file of the user's.
        if found.nlink() > 1 {
            return Err(io::Error::other("the file that has taken its place has another hard link"));
        }
        self.file = file;
        self.identity = (found.dev(), found.ino());
        Ok((found.len(), true))
    }

    /// Returns up to `most` bytes from the file's end, or none if it cannot be read.
    pub(crate) fn last_bytes(&self, most: u64) -> Vec<u8> {
        self.bytes_before(u64::MAX, most)
    }

    /// Returns whether the line that was appended last has gone from its place. `hash` is that line's hash.
    pub(crate) fn has_lost(&self, hash: &str) -> bool {
        let end = (&self.file).stream_position().unwrap_or_default();
        let found = self.bytes_before(end, 2 * hash.len() as u64);
        !found.is_empty() && !String::from_utf8_lossy(&found).contains(hash)
    }

    fn bytes_before(&self, offset: u64, most: u64) -> Vec<u8> {
        let read = || {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file =
                File::from(openat2(&self.root, &self.path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
            let size = file.metadata()?.len().min(offset);
            let mut end = vec![0; size.min(most) as usize];
            file.read_exact_at(&mut end, size.saturating_sub(most)).map(|()| end)
        };
        read().unwrap_or_default()
    }

    /// Appends a line. If a full disk cuts it short, its start is removed again, unless another writer has
    /// appended since.
    pub(crate) fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let written = self.file.write(line)?;
        let rest = self.file.write_all(line.get(written..).unwrap_or_default());
        if rest.is_err()
            && let Ok(end) = self.file.stream_position()
            && self.file.seek(SeekFrom::End(0)).is_ok_and(|size| size == end)
        {
            let _ = self.file.set_len(end.saturating_sub(written as u64));
        }
        rest
    }
}

fn open_for_appending(root: &OwnedFd, path: &Path) -> io::Result<(File, std::fs::Metadata)> {
    // Without O_NONBLOCK, a named pipe in the file's place would hold up the open.
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat2(root, path, flags, Mode::RUSR | Mode::WUSR, ResolveFlags::NO_SYMLINKS)?);
    match file.metadata()? {
        found if found.is_file() => Ok((file, found)),
        _ => Err(io::Error::other("it is no longer a regular file")),
    }
}
