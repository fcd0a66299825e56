//! Lists the host's directories as they were when a run began.
//!
//! Change times show afterwards that the host has changed a directory, but not how: a file that was moved
//! away leaves no trace, and those in a directory that was moved into place keep their times. These listings
//! tell such moves from the unrelated saves of an editor. They go to a file in the layer, so that they
//! outlast a kill.
//!
//! Only the first listings are made before the command starts. Where the host changes a directory before it
//! is listed, nothing is known of it, and `apply` refuses what is in doubt there.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use crate::bases::Base;
use crate::encoded;
use crate::timestamp::{Timestamp, change_time};

pub const FILE: &str = "census.jsonl";
/// How many entries are listed before the command starts.
const ENTRIES_AT_LAUNCH: usize = 2000;

/// One directory as it was when the run began. Each is one line of the file.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// The area that it is in, by the name of that area's tree.
    tree: String,
    inode: u64,
    pub base: Base,
    /// The inode of each entry, by its encoded name.
    pub entries: HashMap<String, u64>,
}

/// Returns the listings of one area, by their directory's inode.
pub fn read(layer: &Path, tree: &str) -> HashMap<u64, Listing> {
    let lines = File::open(layer.join(FILE)).into_iter().flat_map(|file| BufReader::new(file).lines());
    let listings = lines.map_while(|line| serde_json::from_str::<Listing>(&line.ok()?).ok());
    listings.filter(|listing| listing.tree == tree).map(|listing| (listing.inode, listing)).collect()
}

/// A directory to list.
pub struct QueuedDirectory {
    pub tree: &'static str,
    pub path: PathBuf,
    /// The device of its area. A directory on another is not listed, since its inodes could be mistaken for
    /// those on this one.
    pub device: u64,
}

/// A breadth-first listing of the host's directories that is under way.
pub struct Census {
    file: BufWriter<File>,
    since: Timestamp,
    /// The directories that are still to be listed, the shallowest first.
    waiting: VecDeque<QueuedDirectory>,
}

impl Census {
    /// Lists the first directories. Returns `None` if there is nothing more to list, or no room for it.
    pub fn begin(layer: &Path, since: Timestamp, roots: Vec<QueuedDirectory>) -> Option<Self> {
        let file = BufWriter::new(File::create(layer.join(FILE)).ok()?);
        let mut census = Self { file, since, waiting: roots.into() };
        census.list_while(|entries| entries < ENTRIES_AT_LAUNCH).ok()?;
        Some(census).filter(|census| !census.waiting.is_empty())
    }

    /// Lists the rest while the command runs.
    pub fn continue_in_thread(mut self) -> Option<CensusThread> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_stopped);
        let list = move || drop(self.list_while(|_| !flag.load(Ordering::Relaxed)));
        let thread = std::thread::Builder::new().name("census".into()).spawn(list).ok()?;
        Some(CensusThread { is_stopped, thread })
    }

    /// Lists directories for as long as `goes_on` says so. It is told how many entries have been listed.
    fn list_while(&mut self, goes_on: impl Fn(usize) -> bool) -> io::Result<()> {
        let mut entries = 0;
        while goes_on(entries)
            && let Some(directory) = self.waiting.pop_front()
        {
            let Some(listing) = self.list(&directory) else { continue };
            entries += 1 + listing.entries.len();
            serde_json::to_writer(&mut self.file, &listing)?;
            self.file.write_all(b"\n")?;
        }
        self.file.flush()
    }

    /// Lists one directory and queues its subdirectories. Returns `None` if it cannot be listed, or has
    /// changed since the run began.
    fn list(&mut self, &QueuedDirectory { tree, ref path, device }: &QueuedDirectory) -> Option<Listing> {
        let before = path.symlink_metadata().ok().filter(|found| found.is_dir() && found.dev() == device)?;
        let base = Base::read(path, Some(&before), false).ok()?;
        let mut entries = HashMap::new();
        for entry in std::fs::read_dir(path).ok()? {
            let entry = entry.ok()?;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.waiting.push_back(QueuedDirectory { tree, path: entry.path(), device });
            }
            entries.insert(encoded::text(entry.file_name().as_ref()), entry.ino());
        }
        let after = path.symlink_metadata().ok()?;
        let is_unchanged = after.ino() == before.ino() && change_time(&after) < self.since;
        is_unchanged.then(|| Listing { tree: tree.to_owned(), inode: before.ino(), base, entries })
    }
}

/// The thread that finishes a census.
pub struct CensusThread {
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl CensusThread {
    pub fn stop(self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        let _ = self.thread.join();
    }
}
