//! Keeps what a `deny write` covers, where no mount can, and puts it back when it changes.
//!
//! The copies are in the supervisor's memory, out of the sandbox's reach. A change by the host looks the
//! same as one by the sandbox, so whatever is replaced is moved aside and never deleted.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aee_plan::{Access, Origin};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, Stat, lstat, mkdirat, openat, renameat_with, symlinkat,
    unlinkat,
};
use rustix::io::Errno;

use crate::state::{ASIDE, make_readable, open_directory, open_without_links, through};
use crate::{Noted, View};

const MAX_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: usize = 10_000;
const MAX_HANDLES: usize = 256;

#[derive(Default)]
pub struct Originals {
    entries: BTreeMap<PathBuf, Entry>,
    bytes: u64,
    handles: usize,
}

struct Entry {
    origin: Rc<Origin>,
    was: Was,
    mode: Mode,
    /// On a directory that has more in it than is kept, to find it by if it is renamed.
    handle: Option<OwnedFd>,
}

enum Was {
    /// With the number of its names.
    File(Vec<u8>, u64),
    Link(PathBuf),
    /// Unless it is sealed, its mode and its other entries may change.
    Directory {
        sealed: bool,
    },
    /// A pipe, or a file that this user cannot read.
    Other,
    /// A path that must not be read, and so must not appear.
    Nothing,
}

pub struct Finding {
    pub path: PathBuf,
    pub origin: Rc<Origin>,
    /// What was done about it. `None` for a file that cannot be hidden, and is left where it is.
    pub outcome: Option<String>,
}

impl Originals {
    /// Returns false if it is past the limits.
    pub(super) fn keep(&mut self, top: &Path, origin: &Origin, view: &View) -> bool {
        let (mut waiting, mut kept, origin) = (vec![top.to_owned()], Vec::new(), Rc::new(origin.clone()));
        let mut bytes = self.bytes;
        while let Some(path) = waiting.pop() {
            let is_new = !self.entries.contains_key(&path) && !view.access(&path).has(Access::WRITE);
            let Some(found) = is_new.then(|| lstat(&path).noted(&path)).flatten() else { continue };
            bytes += found.st_size.cast_unsigned();
            if bytes > MAX_BYTES || self.entries.len() + kept.len() + waiting.len() > MAX_ENTRIES {
                return false;
            }
            let was = look(&path, &found);
            if matches!(was, Was::Directory { .. }) {
                waiting.extend(listing(&path));
            }
            kept.push((
                path,
                Entry {
                    origin: Rc::clone(&origin),
                    was,
                    mode: Mode::from_raw_mode(found.st_mode),
                    handle: None,
                },
            ));
        }
        self.entries.extend(kept);
        self.bytes = bytes;
        true
    }

    pub(super) fn expect_none(&mut self, path: &Path, origin: &Origin) {
        if !origin.optional {
            self.entries.insert(
                path.to_owned(),
                Entry {
                    origin: Rc::new(origin.clone()),
                    was: Was::Nothing,
                    mode: Mode::empty(),
                    handle: None,
                },
            );
        }
    }

    /// Keeps a name that leads to what is kept.
    pub(super) fn pin(&mut self, path: &Path) {
        let kept = |(_, entry): &(&PathBuf, &Entry)| !matches!(entry.was, Was::Nothing);
        let Some(found) = lstat(path).noted(path) else { return };
        let was = match look_shallowly(path, &found) {
            Some(was) if !self.entries.contains_key(path) => was,
            _ => return,
        };
        // A link on the way to a protected file has nothing under it.
        let cause = self
            .under(path)
            .find(kept)
            .or_else(|| self.entries.iter().find(kept).filter(|_| matches!(was, Was::Link(_))));
        if let Some(origin) = cause.map(|(_, entry)| Rc::clone(&entry.origin)) {
            let handle = (self.handles < MAX_HANDLES).then(|| open_directory(path).ok()).flatten();
            self.handles += usize::from(handle.is_some());
            self.entries.insert(
                path.to_owned(),
                Entry { origin, was, mode: Mode::from_raw_mode(found.st_mode), handle },
            );
        }
    }

    /// The rules under which a file that appears ends the sandbox.
    pub fn awaiting(&self) -> impl Iterator<Item = &Origin> {
        self.entries.values().filter(|entry| matches!(entry.was, Was::Nothing)).map(|entry| &*entry.origin)
    }

    fn under<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Entry)> {
        self.entries
            .range::<Path, _>((Bound::Included(top), Bound::Unbounded))
            .take_while(move |(path, _)| path.starts_with(top))
    }

    /// What to watch, at and under `top`.
    pub fn paths<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.under(top).map(|(path, _)| path.as_path())
    }

    /// Undoes what has changed at and under `top`. `is_last` if no later look will follow.
    pub fn restore(&self, top: &Path, view: &View, is_last: bool) -> Vec<Finding> {
        let mut findings = Vec::<Finding>::new();
        let mut note = |path: &Path, entry: &Entry, outcome| {
            if !findings.last().is_some_and(|above| path.starts_with(&above.path)) {
                findings.push(Finding { path: path.to_owned(), origin: Rc::clone(&entry.origin), outcome });
            }
        };
        let is_stranger = |path: &Path| {
            let is_aside = path.file_name().is_some_and(|name| name.to_string_lossy().contains(ASIDE));
            !self.entries.contains_key(path) && !view.access(path).has(Access::WRITE) && !is_aside
        };
        let sealed = |entry: &&Entry| matches!(entry.was, Was::Directory { sealed: true });
        let above = top.parent().and_then(|parent| self.entries.get(parent)).filter(sealed);
        let mut strangers =
            Vec::from_iter(above.filter(|_| is_stranger(top)).map(|entry| (top.to_owned(), entry)));
        for (path, entry) in self.under(top) {
            if matches!(entry.was, Was::Nothing) {
                lstat(path).into_iter().for_each(|_| note(path, entry, None));
            } else if !entry.is_at(path) {
                entry
                    .put_back(path, view, is_last)
                    .into_iter()
                    .for_each(|outcome| note(path, entry, Some(outcome)));
            } else if sealed(&entry) {
                strangers.extend(listing(path).filter(|path| is_stranger(path)).map(|path| (path, entry)));
            }
        }
        for (path, entry) in strangers {
            match view.state.move_aside(&path) {
                Ok(to) => note(&path, entry, Some(format!("moved aside to {}", to.display()))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => note(&path, entry, Some(stuck("moved aside", &error))),
            }
        }
        findings
    }
}

impl Entry {
    fn is_at(&self, path: &Path) -> bool {
        let found = lstat(path).or_else(|errno| {
            // The sandbox may have taken away our permission to look.
            let mut above: Vec<_> = path.ancestors().skip(1).filter(|_| errno == Errno::ACCESS).collect();
            above.retain(|directory| lstat(directory.join(".")).is_err());
            above.iter().rev().for_each(|directory| drop(make_readable(directory)));
            lstat(path)
        });
        let Ok(found) = found else { return false };
        let same_mode = Mode::from_raw_mode(found.st_mode) == self.mode;
        match (&self.was, look_shallowly(path, &found)) {
            (Was::Directory { sealed }, Some(Was::Directory { .. })) => same_mode || !sealed,
            (Was::Link(target), Some(Was::Link(now))) => *target == now,
            // Through a further name it could be written later, with nobody watching.
            (Was::File(bytes, names), None) if same_mode && found.st_size == bytes.len() as i64 => {
                matches!(look(path, &found), Was::File(now, more) if now == *bytes && more <= *names)
            }
            (Was::Other, None) => {
                same_mode
                    && found.st_size.cast_unsigned() <= MAX_BYTES
                    && matches!(look(path, &found), Was::Other)
            }
            _ => false,
        }
    }

    /// `None` if another change got in between, and nothing was done.
    fn put_back(&self, path: &Path, view: &View, is_last: bool) -> Option<String> {
        let is_directory = lstat(path).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_dir());
        let only_mode = is_directory && matches!(self.was, Was::Directory { .. });
        let moved = match (!only_mode).then(|| view.state.move_aside(path)) {
            Some(Ok(to)) => Some(format!("moved aside to {}", to.display())),
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                return Some(stuck("moved aside", &error));
            }
            _ => None,
        };
        let back = match self
            .move_back(path, view)
            .map_or_else(|| self.create(path).map(|()| None), |from| Ok(Some(from)))
        {
            Ok(Some(from)) => {
                format!("it holds protected files, so it was moved back from {}", view.places.spell(&from))
            }
            Ok(None) => "the original put back".to_owned(),
            Err(error)
                if !is_last
                    && matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists) =>
            {
                return moved;
            }
            Err(error) => {
                stuck("put back", &error) + &is_last.then(|| self.rescue(view)).flatten().unwrap_or_default()
            }
        };
        Some(moved.map_or_else(|| back.clone(), |moved| format!("{moved}, and {back}")))
    }

    /// Saves the only copy on some file system that has room, and says where.
    fn rescue(&self, view: &View) -> Option<String> {
        let Was::File(bytes, _) = &self.was else { return None };
        let save = |directory: &Path| {
            let mut file = tempfile::Builder::new().prefix("aee-original-").tempfile_in(directory).ok()?;
            file.write_all(bytes).ok().and_then(|()| file.keep().ok())
        };
        let (_, place) =
            [&*view.state.aside, &std::env::temp_dir(), "/dev/shm".as_ref()].into_iter().find_map(save)?;
        Some(format!("; the original is at {}", place.display()))
    }

    /// Returns where the directory had gone.
    fn move_back(&self, path: &Path, view: &View) -> Option<PathBuf> {
        let from = std::fs::read_link(through(self.handle.as_ref()?)).ok()?;
        // Whatever is at that name by now, the sandbox could have moved it here by itself.
        let old = from.parent().filter(|above| view.access(above).has(Access::WRITE))?;
        let (old, new) = (open_directory(old).ok()?, open_directory(path.parent()?).ok()?);
        renameat_with(old, from.file_name()?, new, path.file_name()?, RenameFlags::NOREPLACE)
            .ok()
            .map(|()| from)
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let directory = open_directory(parent)?;
        let set_mode = |file: &OwnedFd, mode: u32| {
            std::fs::set_permissions(through(file), PermissionsExt::from_mode(mode))
        };
        let before = rustix::fs::fstat(&directory)?.st_mode & 0o7777;
        let locked = before & 0o700 != 0o700;
        if locked {
            set_mode(&directory, before | 0o700)?;
        }
        let made = match &self.was {
            Was::File(bytes, _) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(&directory, name, flags, Mode::RUSR | Mode::WUSR)?);
                // Part of it would be taken for another change, and moved aside in its turn.
                let written =
                    file.write_all(bytes).inspect_err(|_| _ = unlinkat(&directory, name, AtFlags::empty()));
                written.and_then(|()| set_mode(&file.into(), self.mode.bits()))
            }
            Was::Link(target) => Ok(symlinkat(target, &directory, name)?),
            Was::Directory { .. } => {
                let _ = mkdirat(&directory, name, Mode::RWXU);
                set_mode(&open_directory(path)?, self.mode.bits())
            }
            Was::Other | Was::Nothing => Err(io::Error::other("no copy of it could be kept")),
        };
        if locked { made.and(set_mode(&directory, before)) } else { made }
    }
}

fn stuck(action: &str, error: &io::Error) -> String {
    format!("it could NOT be {action} ({error}), so check it before anything runs it")
}

fn listing(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    crate::trouble::entries(directory).map(|entry| entry.path())
}

/// `None` for anything but a link or a directory.
fn look_shallowly(path: &Path, found: &Stat) -> Option<Was> {
    match FileType::from_raw_mode(found.st_mode) {
        FileType::Symlink => std::fs::read_link(path).noted(path).map(Was::Link),
        kind => kind.is_dir().then_some(Was::Directory { sealed: false }),
    }
}

fn look(path: &Path, found: &Stat) -> Was {
    let read = || {
        let file = File::from(
            open_without_links(path, OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty()).noted(path)?,
        );
        let (size, mut bytes) =
            (found.st_size.cast_unsigned(), Vec::with_capacity(found.st_size as usize + 1));
        file.take(size + 1).read_to_end(&mut bytes).noted(path).map(|_| Was::File(bytes, found.st_nlink as _))
    };
    match look_shallowly(path, found) {
        Some(Was::Directory { .. }) => Was::Directory { sealed: true },
        Some(link) => link,
        None => FileType::from_raw_mode(found.st_mode).is_file().then(read).flatten().unwrap_or(Was::Other),
    }
}
