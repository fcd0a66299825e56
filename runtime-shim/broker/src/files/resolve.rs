//! Finds the file that a path names for the caller, and the path with no link in it that the rules know it
//! by.
//!
//! The result holds descriptors, so a handler acts on the file that was judged even if the path changes.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aee_files::facts;
use aee_history::EntryKind;
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, openat};
use rustix::io::Errno;

use super::FileBroker;
use super::paths::{DirectoryEntry, FileHandle, LastComponent, ResolvedPath};
use super::procfs::{is_of_procfs, is_the_brokers_own};
use super::walk::walk;
use crate::caller::{Caller, O_PATH_FLAGS, descriptor_entry, read_link};
use crate::errno;

/// Stands for any name that no rule spells out.
pub const ANY_ENTRY: &str = "#";
/// What procfs puts after the path of a file whose name has been removed.
pub const DELETED: &[u8] = b" (deleted)";
/// The most that is read of a file to judge it. Only git's index comes near.
const MAX_JUDGED_BYTES: u64 = 512 << 20;

impl FileBroker {
    /// Resolves `text` as the kernel would for the caller. A relative path starts at its descriptor
    /// `directory`.
    pub(super) fn find(
        &self,
        caller: &Caller<'_>,
        directory: i32,
        text: &Path,
        last: LastComponent,
    ) -> Result<ResolvedPath, Errno> {
        self.find_restricted(caller, (directory, text), last, ResolveFlags::empty())
    }

    /// Like `find`, under the restrictions of `openat2` that are in `how`.
    pub(super) fn find_restricted(
        &self,
        caller: &Caller<'_>,
        named: (i32, &Path),
        last: LastComponent,
        how: ResolveFlags,
    ) -> Result<ResolvedPath, Errno> {
        self.resolve(caller, named, last, how).and_then(|found| found.error.map_or(Ok(found), Err))
    }

    /// Like `find`, but leaves an error of the last component in the result. A rename finds both directories
    /// before it looks at either name.
    pub(super) fn find_for_renaming(
        &self,
        caller: &Caller<'_>,
        named: (i32, &Path),
        on_dots: Errno,
    ) -> Result<ResolvedPath, Errno> {
        self.resolve(caller, named, LastComponent::Entry([on_dots; 3]), ResolveFlags::empty())
    }

    fn resolve(
        &self,
        caller: &Caller<'_>,
        (directory, text): (i32, &Path),
        last: LastComponent,
        how: ResolveFlags,
    ) -> Result<ResolvedPath, Errno> {
        if text.as_os_str().is_empty() {
            return Err(Errno::NOENT);
        }
        if text.is_absolute() && how.contains(ResolveFlags::BENEATH) {
            return Err(Errno::XDEV);
        }
        if let Some(found) =
            how.is_empty().then(|| self.find_quickly(caller, (directory, text), last)).flatten()
        {
            return self.check_visible(found);
        }
        let shown = self.landlock_only.as_ref().and_then(|root| root.table.shown(text));
        walk(self, caller, (directory, shown.as_deref().unwrap_or(text)), last, how)
            .and_then(|found| self.check_visible(found))
    }

    /// Returns the absolute path as the sandbox knows it, if it follows from the text alone and has no `..`
    /// in it.
    pub(super) fn lexical_path(&self, caller: &Caller<'_>, directory: i32, text: &Path) -> Option<PathBuf> {
        self.lexical_real_path(caller, directory, text).map(|path| self.shown(path))
    }

    /// Like `lexical_path`, but as the kernel would take it. In `landlock_only` mode the two can differ.
    pub(super) fn lexical_real_path(
        &self,
        caller: &Caller<'_>,
        directory: i32,
        text: &Path,
    ) -> Option<PathBuf> {
        let bytes = text.as_os_str().as_bytes();
        if bytes.is_empty()
            || bytes.split(|byte| *byte == b'/').any(|name| name == b"..")
            || self.has_chroots.load(Ordering::SeqCst)
        {
            return None;
        }
        if text.is_absolute() {
            return Some(text.to_owned());
        }
        let start = caller.read_proc_link(descriptor_entry(directory)).ok()?;
        (start.is_absolute() && !start.as_os_str().as_bytes().ends_with(DELETED)).then(|| start.join(text))
    }

    /// Resolves the usual kind of path in few calls: one that ends in a plain name and has no link in it.
    fn find_quickly(
        &self,
        caller: &Caller<'_>,
        (directory, text): (i32, &Path),
        last: LastComponent,
    ) -> Option<ResolvedPath> {
        let name = text.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').next()?;
        if name.is_empty() || name == b"." {
            return None;
        }
        let found = self
            .find_plain(&PathBuf::from_iter(self.lexical_path(caller, directory, text)?.components()))
            .ok()?;
        (!found.is(FileType::Symlink) || !matches!(last, LastComponent::Follow | LastComponent::Create(true)))
            .then_some(found)
    }

    /// Finds the file behind one of the caller's descriptors.
    pub(super) fn find_descriptor(&self, caller: &Caller<'_>, fd: i32) -> Result<ResolvedPath, Errno> {
        self.check_visible(self.by_descriptor(caller.descriptor(fd)?, ResolvedPath::default())?)
    }

    /// Finds what is at a path of the broker's own choosing. It fails if there is a link before the last
    /// name.
    pub(super) fn find_plain(&self, path: &Path) -> Result<ResolvedPath, Errno> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let directory = Arc::new(self.open_path(parent, O_PATH_FLAGS)?);
        let file = self.look_up(&directory, path)?;
        let entry = Some(DirectoryEntry { directory, name: name.to_owned() });
        Ok(ResolvedPath { path: path.to_owned(), file, entry, ..ResolvedPath::default() })
    }

    /// Completes `found` with the file behind one of our own descriptors, and that file's path.
    pub(super) fn by_descriptor(&self, fd: OwnedFd, mut found: ResolvedPath) -> Result<ResolvedPath, Errno> {
        let mut file = FileHandle::new(fd)?;
        let real = self.real_path_of(&file.fd)?;
        found.path = self.shown(real.clone());
        let is_a_live_directory = file.facts.kind.is_dir() && file.facts.names > 0;
        if let Some(former) =
            found.path.as_os_str().as_bytes().strip_suffix(DELETED).filter(|_| !is_a_live_directory)
        {
            // A file may really have such a name, so both are judged.
            let is_memory_file = former.starts_with(b"/memfd:") && file.facts.names == 0;
            let former =
                if is_memory_file { "memfd".into() } else { PathBuf::from(OsStr::from_bytes(former)) };
            found.spellings.push(std::mem::replace(&mut found.path, former));
            found.is_deleted = true;
        }
        // The user may have replaced a granted file, and its path then has " (deleted)" after it.
        let is_pinned = self.landlock_only.as_ref().is_some_and(|root| root.is_pinned(&found.path));
        found.is_out_of_view = self.is_hidden(&found.path);
        if found.path.is_absolute() && self.is_out_of_view(&real) && !is_pinned {
            match file.facts.kind {
                FileType::Directory => file = FileHandle::new(self.open_path(&found.path, O_PATH_FLAGS)?)?,
                _ => found.is_out_of_view = true,
            }
        }
        Ok(ResolvedPath { file: Some(file), entry: None, is_by_descriptor: true, ..found })
    }

    /// Returns a directory of the caller's with its path. A host directory that is out of view is replaced by
    /// the sandbox's directory of that name.
    pub(super) fn enter(&self, directory: OwnedFd) -> Result<(OwnedFd, PathBuf), Errno> {
        let real = self.real_path_of(&directory)?;
        if self.is_out_of_view(&real) && facts(&directory, "")?.kind.is_dir() {
            return Ok((self.open_path(&real, O_PATH_FLAGS)?, real));
        }
        Ok((directory, self.shown(real)))
    }

    /// Returns the path that the kernel has for an open file, even for a directory deeper than `PATH_MAX`.
    pub(super) fn real_path_of(&self, file: &OwnedFd) -> Result<PathBuf, Errno> {
        let mut above = None::<OwnedFd>;
        let mut names = Vec::new();
        loop {
            let here = above.as_ref().unwrap_or(file);
            match read_link(&self.descriptors, here.as_raw_fd().to_string()) {
                // Procfs spells out no more than a page.
                Err(Errno::NAMETOOLONG) => {}
                place => return place.map(|top| names.iter().rev().fold(top, |path, name| path.join(name))),
            }
            let parent = openat(here, "..", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
            let parent = parent.map_err(|_| Errno::NAMETOOLONG)?;
            let id = facts(here, "")?.id;
            let is_ours =
                |name: &OsString| name != ".." && facts(&parent, name).is_ok_and(|found| found.id == id);
            names.push(list(&parent)?.into_iter().map(|(name, _)| name).find(is_ours).ok_or(Errno::NOENT)?);
            above = Some(parent);
        }
    }

    /// Refuses what the kernel would open for the broker, and not for the caller.
    fn check_visible(&self, found: ResolvedPath) -> Result<ResolvedPath, Errno> {
        if !found.is_by_descriptor && self.is_hidden(&found.path) {
            return Err(Errno::NOENT);
        }
        let is_foreign = |file: &FileHandle| !found.path.starts_with("/proc") && is_of_procfs(file);
        if is_the_brokers_own(&found.path) || found.file.as_ref().is_some_and(is_foreign) {
            return Err(Errno::ACCESS);
        }
        Ok(found)
    }

    /// Opens the last name of `path` in `directory`, without following a link. Returns `None` if nothing is
    /// there.
    pub(super) fn look_up(&self, directory: &OwnedFd, path: &Path) -> Result<Option<FileHandle>, Errno> {
        let opened = match self.is_mount_point(path) {
            true => self.open_path(path, O_PATH_FLAGS | OFlags::NOFOLLOW),
            false => openat(
                directory,
                path.file_name().ok_or(Errno::INVAL)?,
                O_PATH_FLAGS | OFlags::NOFOLLOW,
                Mode::empty(),
            ),
        };
        match opened {
            Err(Errno::NOENT) => Ok(None),
            opened => FileHandle::new(opened?).map(Some),
        }
    }

    /// Opens the same file again with other flags, through its link in procfs.
    pub(super) fn reopen(&self, file: &FileHandle, flags: OFlags) -> Result<OwnedFd, Errno> {
        // With a slash after it, the link is followed whatever the flags say.
        let (name, flags) = if file.facts.kind.is_dir() {
            (file.fd_name() + "/", flags)
        } else {
            (file.fd_name(), flags - OFlags::NOFOLLOW)
        };
        openat(&self.descriptors, name, flags | OFlags::CLOEXEC | OFlags::NOCTTY, Mode::empty())
    }

    /// Returns what git would store for a regular file or a link.
    pub(super) fn content(&self, file: &FileHandle) -> Result<(EntryKind, Vec<u8>), Errno> {
        match file.facts.kind {
            FileType::Symlink => {
                Ok((EntryKind::Link, read_link(&file.fd, "")?.into_os_string().into_encoded_bytes()))
            }
            FileType::RegularFile => {
                let opened = File::from(self.reopen(file, OFlags::NONBLOCK)?);
                let mut bytes = Vec::new();
                let length = opened.metadata().map_err(errno)?.len();
                if length > MAX_JUDGED_BYTES {
                    return Err(Errno::FBIG);
                }
                bytes.reserve_exact(length as usize);
                opened.take(length).read_to_end(&mut bytes).map_err(errno)?;
                Ok((
                    if file.facts.mode & Mode::XUSR.bits() == 0 {
                        EntryKind::File
                    } else {
                        EntryKind::Program
                    },
                    bytes,
                ))
            }
            _ => Err(Errno::ACCESS),
        }
    }
}

/// Returns the names in a directory that is open for reading, without `.` and `..`.
pub fn list(directory: impl AsFd) -> Result<Vec<(OsString, FileType)>, Errno> {
    let mut names = Vec::new();
    for entry in Dir::read_from(&directory)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        match entry.file_type() {
            _ if name == "." || name == ".." => {}
            FileType::Unknown => names.push((name.to_owned(), facts(&directory, name)?.kind)),
            kind => names.push((name.to_owned(), kind)),
        }
    }
    Ok(names)
}
