//! Keeps track of the files that the sandbox may have open for writing, for when it gains a label.
//!
//! The broker sees no `close`, so from time to time it asks the kernel which of them still have a writer. A file of
//! which the kernel cannot say that counts as open.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use aee_files::FileId;
use foldhash::HashMap;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::FileBroker;
use super::paths::FileHandle;
use super::resolve::list;
use crate::caller::read_link;
use crate::lock;
use crate::procfs::{procfs_root, read_thread_file};

/// The files are looked at again when there are this many, or twice as many as were left the last time.
const LEAST_BETWEEN_LOOKS: usize = 64;
/// They are also looked at after a while, since a deleted file takes up its space until it is let go.
const PAUSES: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(60);
const OVERLAYFS_SUPER_MAGIC: fs::FsWord = 0x794c_7630;
/// A search of the mappings gives up if it still finds new processes after this many rounds.
const MAX_ROUNDS: usize = 16;

#[derive(Default)]
pub struct Writers {
    files: HashMap<FileId, FileHandle>,
    left_last_time: usize,
    /// When the next look is due, and how long the pause before it is.
    next_look: Option<(Instant, Duration)>,
}

impl Writers {
    pub fn add(&mut self, file: FileHandle, broker: &FileBroker) {
        if self.files.len() >= LEAST_BETWEEN_LOOKS.max(2 * self.left_last_time) {
            self.drop_closed(broker);
        }
        self.files.insert(file.facts.id, file);
        if self.next_look.is_none_or(|(_, pause)| pause > *PAUSES.start()) {
            self.look_after(*PAUSES.start());
        }
    }

    pub fn drop_closed(&mut self, broker: &FileBroker) {
        let closed = self.files.extract_if(|_, file| broker.has_no_writer(file));
        let on_overlay = Vec::from_iter(closed.filter(|(_, file)| is_on_overlay(file)));
        // An overlay maps the file that is behind it, so its own file's count of writers leaves mappings out.
        if !on_overlay.is_empty() {
            let mappings = broker.shared_mappings();
            let may_be_mapped =
                |file: &FileHandle| mappings.as_ref().is_none_or(|found| found.may_hold(file, broker));
            self.files.extend(on_overlay.into_iter().filter(|(_, file)| may_be_mapped(file)));
        }
        self.left_last_time = self.files.len();
    }

    pub fn files(&self) -> impl Iterator<Item = &FileHandle> {
        self.files.values()
    }

    fn look_after(&mut self, pause: Duration) {
        self.next_look = (!self.files.is_empty()).then(|| (Instant::now() + pause, pause));
    }
}

fn is_on_overlay(file: &FileHandle) -> bool {
    fs::fstatfs(&file.fd).ok().is_none_or(|found| found.f_type == OVERLAYFS_SUPER_MAGIC)
}

/// The files that some process has mapped as shared. Whether procfs gives the overlay's inode number depends on the
/// kernel, so a file is also known by its name.
#[derive(Default)]
struct SharedMappings {
    inodes: HashSet<u64>,
    names: HashSet<String>,
}

impl SharedMappings {
    fn add(&mut self, maps: &str) {
        for line in maps.lines() {
            let mut fields = line.split_ascii_whitespace().skip(1);
            if fields.next().is_some_and(|permissions| permissions.ends_with('s')) {
                self.inodes.extend(fields.nth(2).and_then(|inode| inode.parse::<u64>().ok()));
                self.names.extend(line.rsplit_once('/').map(|(_, name)| name.to_owned()));
            }
        }
    }

    fn may_hold(&self, file: &FileHandle, broker: &FileBroker) -> bool {
        let (Ok(found), Ok(path)) = (fs::fstat(&file.fd), read_link(&broker.descriptors, file.fd_name()))
        else {
            return true;
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.inodes.contains(&found.st_ino) || self.names.contains(&name.replace('\n', "\\012"))
    }
}

impl FileBroker {
    /// Returns how long init may sleep before it must call `drop_closed_writers`.
    pub fn next_look_at_writers(&self) -> Option<Duration> {
        let (due, _) = self.has_labels().then(|| lock(&self.writers).next_look)??;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Lets go of the files that have been closed, if a look is due.
    pub fn drop_closed_writers(&self) {
        if self.next_look_at_writers() == Some(Duration::ZERO) {
            let mut writers = lock(&self.writers);
            let pause = writers.next_look.map_or(*PAUSES.start(), |(_, pause)| 2 * pause);
            writers.drop_closed(self);
            writers.look_after(pause.min(*PAUSES.end()));
        }
    }

    fn has_no_writer(&self, file: &FileHandle) -> bool {
        let is_unwritten = |reader| aee_sys::demand_no_writer(reader).is_ok();
        file.facts.kind.is_file()
            && self.reopen(file, OFlags::RDONLY | OFlags::NONBLOCK).is_ok_and(is_unwritten)
    }

    /// Returns `None` if a process of the sandbox may have been missed.
    fn shared_mappings(&self) -> Option<SharedMappings> {
        let procfs =
            fs::openat(procfs_root().ok()?, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut found = SharedMappings::default();
        let mut seen = HashSet::new();
        // A process can pass a mapping to a child and end, so the search goes on until no process is new.
        for _ in 0..MAX_ROUNDS {
            let processes =
                list(&procfs).ok()?.into_iter().filter_map(|(name, _)| name.to_str()?.parse().ok());
            let new: Vec<u32> = processes.filter(|process| seen.insert(*process)).collect();
            if new.is_empty() {
                return Some(found);
            }
            for process in new {
                match read_thread_file(process, "maps") {
                    Ok(maps) => found.add(&maps),
                    // None of the sandbox's programs can hide its memory, since `may_run` must read that.
                    Err(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => {}
                    Err(_) => return None,
                }
            }
        }
        None
    }
}
