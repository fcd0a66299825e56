//! Keeps, beside the key, where each run's log is and how it ends.
//!
//! A signature cannot show that something is missing, and a killed run signs no last record. The ledger shows
//! both. A run's entry is overwritten in place before and after each record, so it is right wherever the shim is
//! killed, and it is locked for as long as the run lasts.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FlockOperation, OFlags, flock, statat, unlinkat};
use serde::{Deserialize, Serialize};

use crate::store::{RUNS, SigningStore};

const FORMAT: u32 = 1;
/// The first line is padded to this length, so that overwriting it needs no room on the disk.
const HEAD_BYTES: usize = 256;
const KEPT_RUNS: usize = 4096;
/// The ledger is pruned once it has this many entries, so that most launches only list it.
const MAX_RUNS: usize = KEPT_RUNS + 512;

/// The first line of an entry, which says how the run's chain ends.
#[derive(Default, Deserialize, Serialize)]
pub struct ChainEnd {
    /// The hash of the last record that is known to be in the log.
    pub last: Option<String>,
    /// When that was written, in milliseconds since 1970.
    pub time: u64,
    /// The hash of a record that was about to be written, and so may be in the log too.
    pub next: Option<String>,
}

/// The second line of an entry.
#[derive(Deserialize, Serialize)]
struct Particulars {
    format: u32,
    /// The real path of the log, unless that is a pipe or a device.
    log: Option<String>,
}

/// The entry of the run that is being recorded.
pub struct LedgerWriter {
    store: SigningStore,
    run: String,
    file: File,
    size: u64,
    end: ChainEnd,
    /// When the `next` of `end` was announced.
    next_time: u64,
}

impl LedgerWriter {
    pub fn create(store: SigningStore, run: &str, log: Option<&Path>) -> io::Result<Self> {
        prune(&store);
        let file = store.file(&entry_path(run), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        rustix::io::retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
        let (run, size) = (run.to_owned(), HEAD_BYTES as u64);
        let mut writer = Self { store, run, file, size, end: ChainEnd::default(), next_time: 0 };
        writer.write_end()?;
        let log = log.map(|log| log.to_string_lossy().into_owned());
        writer.append(&Particulars { format: FORMAT, log })?;
        Ok(writer)
    }

    /// Announces the record that is about to be written. `is_rotated` says that it goes to a new file.
    pub fn announce(&mut self, hash: &str, is_rotated: bool) -> io::Result<()> {
        if let Some(last) = self.end.last.clone().filter(|_| is_rotated && self.end.next.is_none()) {
            self.append(&last)?;
        }
        self.next_time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        self.end.next = Some(hash.to_owned());
        self.write_end()
    }

    /// Notes that the announced record is in the log.
    pub fn confirm(&mut self) -> io::Result<()> {
        self.end = ChainEnd { last: self.end.next.take(), time: self.next_time, next: None };
        self.write_end()
    }

    /// Removes an entry that can no longer be kept up, since it would tell against a true log.
    pub fn abandon(self) {
        let _ = unlinkat(&self.store.0, entry_path(&self.run), AtFlags::empty());
    }

    fn write_end(&self) -> io::Result<()> {
        let mut line = Vec::with_capacity(HEAD_BYTES);
        serde_json::to_writer(&mut line, &self.end)?;
        line.resize(HEAD_BYTES - 1, b' ');
        line.push(b'\n');
        self.file.write_all_at(&line, 0)
    }

    fn append(&mut self, value: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        self.file.write_all_at(line.as_bytes(), self.size)?;
        self.size += line.len() as u64;
        Ok(())
    }
}

/// What the ledger says of one run.
pub struct LedgerEntry {
    pub run: String,
    pub end: ChainEnd,
    pub log: Option<String>,
    /// The hashes of the records after which the log was rotated.
    pub file_ends: Vec<String>,
    pub is_live: bool,
}

impl LedgerEntry {
    /// Returns `None` if the run has no entry that can be read. `run` may be any text from a log.
    pub fn read(store: &SigningStore, run: &str) -> Option<Self> {
        if !is_run_id(run) {
            return None;
        }
        let mut file = store.file(&entry_path(run), OFlags::RDONLY).ok()?;
        let is_live = flock(&file, FlockOperation::NonBlockingLockShared).is_err();
        let mut text = String::new();
        file.read_to_string(&mut text).ok()?;
        let mut lines = text.lines();
        let end = serde_json::from_str(lines.next()?).ok()?;
        let Particulars { format, log } = serde_json::from_str(lines.next()?).ok()?;
        let file_ends = lines.filter_map(|line| serde_json::from_str(line).ok()).collect();
        (format == FORMAT).then(|| Self { run: run.to_owned(), end, log, file_ends, is_live })
    }

    pub fn all(store: &SigningStore) -> impl Iterator<Item = Self> {
        run_ids(store).into_iter().filter_map(|run| Self::read(store, &run))
    }
}

fn entry_path(run: &str) -> String {
    format!("{RUNS}/{run}")
}

fn is_run_id(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn run_ids(store: &SigningStore) -> Vec<String> {
    let listing =
        store.file(RUNS, OFlags::RDONLY | OFlags::DIRECTORY).ok().and_then(|runs| Dir::new(runs).ok());
    let entries = listing.into_iter().flatten().map_while(Result::ok);
    entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| is_run_id(name))
        .collect()
}

/// Removes the entries of all but the `KEPT_RUNS` runs that wrote last, unless they are live.
fn prune(store: &SigningStore) {
    let changed =
        |run: &str| statat(&store.0, entry_path(run), AtFlags::empty()).map_or(0, |found| found.st_mtime);
    let mut runs = run_ids(store);
    if runs.len() < MAX_RUNS {
        return;
    }
    runs.sort_by_cached_key(|run| std::cmp::Reverse(changed(run)));
    for run in runs.iter().skip(KEPT_RUNS) {
        if LedgerEntry::read(store, run).is_none_or(|entry| !entry.is_live) {
            let _ = unlinkat(&store.0, entry_path(run), AtFlags::empty());
        }
    }
}
