//! File events, by path. The descriptor is made when the first directory is watched.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aee_layout::in_git_directory;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::notice::say;

const NAMES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);

#[derive(Default)]
pub struct Inotify {
    pub fd: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    /// A watch was refused, so events alone are not enough.
    pub incomplete: bool,
}

impl Inotify {
    pub fn watch(&mut self, directory: &Path) {
        let contents = if in_git_directory(directory) { WatchFlags::MODIFY } else { WatchFlags::empty() };
        self.add(directory, NAMES | WatchFlags::ONLYDIR | contents);
    }

    /// Hears of every change to the file, by whichever of its names.
    pub fn watch_closely(&mut self, path: &Path) {
        let contents = if path.is_dir() { NAMES } else { WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE };
        self.add(path, contents | WatchFlags::ATTRIB);
    }

    fn add(&mut self, path: &Path, events: WatchFlags) {
        if self.fd.is_none() {
            self.fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let flags = events | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD;
        match self.fd.as_ref().map(|fd| inotify::add_watch(fd, path, flags)) {
            Some(Ok(watch)) => drop(self.watched.insert(watch, path.to_owned())),
            Some(Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS)) => {}
            _ if std::mem::replace(&mut self.incomplete, true) => {}
            _ => say(
                "this user's inotify limits are used up, so protected files are checked four times a second instead of at once",
            ),
        }
    }

    pub fn unwatch_all(&mut self) {
        // Closing with a watch in place waits for the kernel to free it, which takes longer than a whole launch.
        for (watch, _) in self.watched.drain() {
            let _ = self.fd.as_ref().map(|fd| inotify::remove_watch(fd, watch));
        }
    }

    /// The events that are waiting, up to one buffer: directory, name and kind. The directory is `None` after an overflow.
    pub fn events(&mut self) -> Vec<(Option<PathBuf>, PathBuf, ReadFlags)> {
        let (mut events, mut buffer) = (Vec::new(), [MaybeUninit::uninit(); 16 << 10]);
        let Some(mut reader) = self.fd.as_ref().map(|fd| inotify::Reader::new(fd, &mut buffer)) else {
            return events;
        };
        while let Ok(event) = reader.next() {
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
            match (self.watched.get(&event.wd()), name) {
                _ if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    events.push((None, PathBuf::new(), event.events()))
                }
                _ if event.events().contains(ReadFlags::IGNORED) => drop(self.watched.remove(&event.wd())),
                (Some(directory), Some(name)) => events.push((Some(directory.clone()), name, event.events())),
                (Some(path), None) if let Some((directory, name)) = path.parent().zip(path.file_name()) => {
                    events.push((Some(directory.to_owned()), name.into(), event.events()))
                }
                _ => {}
            }
            if reader.is_buffer_empty() {
                break;
            }
        }
        events
    }
}
