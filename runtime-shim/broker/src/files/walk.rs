//! Resolves a path one name at a time, as the kernel would for the caller.
//!
//! Links are followed here and never by the kernel, which would take `/proc/self` for the broker.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aee_files::facts;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;

use super::FileBroker;
use super::paths::{DirectoryEntry, FileHandle, LastComponent, ResolvedPath};
use super::procfs::{is_of_procfs, is_the_brokers_own, process_of};
use crate::caller::{Caller, O_PATH_FLAGS, read_link};
use crate::errno;

/// The kernel follows at most this many links in one path (`MAXSYMLINKS`).
const MAX_LINKS: usize = 40;

#[derive(Clone)]
struct WalkDirectory {
    fd: Arc<OwnedFd>,
    path: PathBuf,
}

struct Walk<'a> {
    files: &'a FileBroker,
    caller: &'a Caller<'a>,
    how: ResolveFlags,
    root: WalkDirectory,
    here: WalkDirectory,
    /// The components that remain to be resolved.
    waiting: VecDeque<OsString>,
    links: usize,
    found: ResolvedPath,
}

/// Resolves `text`, which starts at the caller's descriptor `directory` if it is relative.
pub fn walk(
    files: &FileBroker,
    caller: &Caller<'_>,
    (directory, text): (i32, &Path),
    last: LastComponent,
    how: ResolveFlags,
) -> Result<ResolvedPath, Errno> {
    let place = |fd: OwnedFd| files.enter(fd).map(|(fd, path)| WalkDirectory { path, fd: Arc::new(fd) });
    let root = if how.intersects(ResolveFlags::IN_ROOT | ResolveFlags::BENEATH) {
        place(caller.descriptor(directory)?)?
    } else if files.has_chroots.load(Ordering::SeqCst) {
        place(caller.open_proc_entry("root", O_PATH_FLAGS)?)?
    } else {
        WalkDirectory { fd: Arc::clone(&files.root), path: "/".into() }
    };
    let here = if text.is_absolute() { root.clone() } else { place(caller.descriptor(directory)?)? };
    let mut walk = Walk {
        files,
        caller,
        how,
        root,
        here,
        waiting: VecDeque::new(),
        links: 0,
        found: ResolvedPath::default(),
    };
    walk.enter(text)?;
    walk.finish(last)
}

impl Walk<'_> {
    /// Puts the names of a path, or of a link's target, before those that are waiting.
    fn enter(&mut self, text: &Path) -> Result<(), Errno> {
        let bytes = text.as_os_str().as_bytes();
        self.found.wants_directory |= self.waiting.is_empty() && bytes.ends_with(b"/");
        for name in bytes.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            self.waiting.push_front(OsStr::from_bytes(name).to_owned());
        }
        if text.is_absolute() {
            if self.how.contains(ResolveFlags::BENEATH) {
                return Err(Errno::XDEV);
            }
            self.move_to(self.root.clone())?;
        }
        self.jump();
        Ok(())
    }

    /// Passes all the leading directories in one call, if there is no link among them.
    fn jump(&mut self) {
        let leading = self.waiting.iter().take(self.waiting.len().saturating_sub(1));
        let leading: Vec<_> = leading.take_while(|name| *name != "..").collect();
        let text = PathBuf::from_iter(&leading);
        let how = ResolveFlags::NO_SYMLINKS | (self.how & ResolveFlags::NO_XDEV);
        let target = self.here.path.join(&text);
        let flags = O_PATH_FLAGS | OFlags::DIRECTORY;
        let open = || match self.files.crosses_mounts(&self.here.path, &target) {
            true if self.how.contains(ResolveFlags::NO_XDEV) => Err(Errno::XDEV),
            true => self.files.open_path(&target, flags),
            false => openat2(&self.here.fd, &text, flags, Mode::empty(), how),
        };
        if !leading.is_empty()
            && let Ok(fd) = open()
        {
            self.here.path.extend(self.waiting.drain(..leading.len()).filter(|name| name != "."));
            self.here.fd = Arc::new(fd);
        }
    }

    fn move_to(&mut self, place: WalkDirectory) -> Result<(), Errno> {
        self.stay_on_mount(&place.fd)?;
        self.here = place;
        Ok(())
    }

    fn stay_on_mount(&self, next: &OwnedFd) -> Result<(), Errno> {
        let crosses = self.how.contains(ResolveFlags::NO_XDEV)
            && facts(next, "")?.mount != facts(&self.here.fd, "")?.mount;
        if crosses { Err(Errno::XDEV) } else { Ok(()) }
    }

    fn finish(mut self, last: LastComponent) -> Result<ResolvedPath, Errno> {
        let mut dots = None;
        while let Some(name) = self.waiting.pop_front() {
            let is_last = self.waiting.is_empty();
            if name == "." || name == ".." {
                dots = Some(name.len());
                self.climb(&name)?;
                continue;
            }
            dots = None;
            let follows = match last {
                _ if !is_last => true,
                LastComponent::Create(_) if self.found.wants_directory => {
                    return self.climb(".".as_ref()).and(Err(Errno::ISDIR));
                }
                LastComponent::Create(follows) => follows,
                LastComponent::Follow => true,
                LastComponent::NoFollow => self.found.wants_directory,
                LastComponent::Entry(_) => false,
            };
            let file = match self.files.look_up(&self.here.fd, &self.here.path.join(&name)) {
                Err(errno @ Errno::NAMETOOLONG) if is_last => {
                    self.found.error = Some(errno);
                    None
                }
                file => file?,
            };
            if let Some(file) = &file {
                self.stay_on_mount(&file.fd)?;
            }
            let found = match file {
                Some(link) if link.facts.kind == FileType::Symlink && follows => {
                    match self.follow(&name, &link)? {
                        Some(fd) => self.files.by_descriptor(fd, std::mem::take(&mut self.found))?,
                        None => continue,
                    }
                }
                file => {
                    let path = self.here.path.join(&name);
                    let slash = if self.found.wants_directory { "/" } else { "" };
                    let entry = DirectoryEntry {
                        directory: Arc::clone(&self.here.fd),
                        name: [name.as_os_str(), slash.as_ref()].join(OsStr::new("")),
                    };
                    ResolvedPath { path, file, entry: Some(entry), ..std::mem::take(&mut self.found) }
                }
            };
            let needs_directory =
                !is_last || (found.wants_directory && !matches!(last, LastComponent::Entry(_)));
            if needs_directory && found.file.is_some() && !found.is(FileType::Directory) {
                return Err(Errno::NOTDIR);
            }
            if is_last {
                return Ok(found);
            }
            let ResolvedPath { path, file, spellings, wants_directory, .. } = found;
            self.here = WalkDirectory { fd: Arc::new(file.ok_or(Errno::NOENT)?.fd), path };
            self.found = ResolvedPath { spellings, wants_directory, ..ResolvedPath::default() };
        }
        if let LastComponent::Entry([dot, dot_dot, root]) = last {
            let error = Some(dots.map_or(root, |count| if count == 1 { dot } else { dot_dot }));
            let entry = Some(DirectoryEntry { directory: self.here.fd, name: ".".into() });
            return Ok(ResolvedPath { path: self.here.path, entry, error, ..self.found });
        }
        let file = Some(FileHandle::new(self.here.fd.try_clone().map_err(errno)?)?);
        Ok(ResolvedPath { path: self.here.path, file, ..self.found })
    }

    /// Takes a step to `.` or `..`.
    fn climb(&mut self, dots: &OsStr) -> Result<(), Errno> {
        let stays = dots == "." || self.here.path == self.root.path;
        if stays && dots == ".." && self.how.contains(ResolveFlags::BENEATH) {
            return Err(Errno::XDEV);
        }
        let fd = openat(&self.here.fd, if stays { "." } else { ".." }, O_PATH_FLAGS, Mode::empty())?;
        if !stays {
            let (fd, path) =
                match self.here.path.parent().filter(|_| self.files.is_mount_point(&self.here.path)) {
                    Some(above) => (self.files.open_path(above, O_PATH_FLAGS)?, above.to_owned()),
                    None => self.files.enter(fd)?,
                };
            self.move_to(WalkDirectory { path, fd: Arc::new(fd) })?;
            if self.waiting.front().is_some_and(|next| next != "..") {
                self.jump();
            }
        }
        Ok(())
    }

    /// Follows a link. For a magic link of procfs, it returns the file. For any other, it queues the target.
    fn follow(&mut self, name: &OsStr, link: &FileHandle) -> Result<Option<OwnedFd>, Errno> {
        self.links += 1;
        if self.links > MAX_LINKS || self.how.contains(ResolveFlags::NO_SYMLINKS) {
            return Err(Errno::LOOP);
        }
        let path = self.here.path.join(name);
        if process_of(&path).is_some() && is_of_procfs(link) {
            if self.files.is_hidden(&path) {
                return Err(Errno::NOENT);
            }
            if is_the_brokers_own(&path) {
                return Err(Errno::ACCESS);
            }
            if self.how.contains(ResolveFlags::NO_MAGICLINKS) {
                return Err(Errno::LOOP);
            }
            if self.how.intersects(ResolveFlags::IN_ROOT | ResolveFlags::BENEATH | ResolveFlags::NO_XDEV) {
                return Err(Errno::XDEV);
            }
            return openat(&self.here.fd, name, O_PATH_FLAGS, Mode::empty()).map(Some);
        }
        let target = self.caller.own_process_link(&path).unwrap_or_else(|| read_link(&link.fd, ""))?;
        if !self.waiting.iter().any(|name| name == "..") {
            self.found.spellings.push(
                self.waiting.iter().filter(|name| *name != ".").fold(path, |path, name| path.join(name)),
            );
        }
        self.enter(&target).map(|()| None)
    }
}
