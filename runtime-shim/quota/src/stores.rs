//! Measures the memory that a sandbox keeps outside its processes: in tmpfs files and System V segments.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// About what the kernel spends on a file, besides its contents.
const BYTES_PER_FILE: u64 = 1 << 10;
/// The unit of `st_blocks`, on every file system.
const STAT_BLOCK_BYTES: u64 = 512;
pub const TMPFS_MAGIC: u64 = 0x0102_1994;

/// Files of the private directories that were unlinked, and may still be mapped. The list is `None` unless
/// memory is watched, since only the meter closes them.
pub type UnlinkedFiles = Arc<Mutex<Option<Vec<File>>>>;
/// The bytes that each file in memory takes, by its device and inode.
pub(crate) type FileSizes = HashMap<(u64, u64), u64>;

/// The places where a sandbox can keep memory that belongs to none of its processes.
#[derive(Default)]
pub struct MemoryStores {
    /// The tmpfs of the private directories, in namespaces.
    pub private: Option<File>,
    /// The private directories that are on a tmpfs, in `landlock_only` mode.
    pub temporary: Vec<TemporaryTree>,
    pub unlinked: UnlinkedFiles,
    /// The /proc/sysvipc/shm that lists the sandbox's segments, if the kernel has one.
    pub segments: Option<File>,
    /// The process that creates all of the sandbox's segments. It is set where `segments` lists the host's
    /// too.
    pub segments_creator: Option<i32>,
}

impl MemoryStores {
    /// Adds each file that it can identify to `files`, which already holds the open ones. Returns the bytes
    /// that belong to none of those. `mapped` lists the files that the sandbox has mapped.
    pub(crate) fn measure(
        &mut self,
        files: &mut FileSizes,
        mapped: impl FnOnce() -> HashSet<(u64, u64)>,
    ) -> io::Result<u64> {
        if let Ok(mut unlinked) = self.unlinked.lock() {
            let unlinked = unlinked.get_or_insert_default();
            let mapped = LazyCell::new(mapped);
            let is_used = |(identity, _)| files.contains_key(&identity) || mapped.contains(&identity);
            unlinked.retain(|file| file.metadata().is_ok_and(|found| is_used(identity_and_size(&found))));
            files.extend(
                unlinked.iter().filter_map(|file| file.metadata().ok()).map(|file| identity_and_size(&file)),
            );
        }
        let mut bytes = self.temporary.iter().map(|tree| tree.measure(files)).sum::<io::Result<u64>>()?;
        if let Some(private) = &self.private {
            bytes += bytes_used(&rustix::fs::fstatvfs(private)?);
        }
        if let Some(segments) = &mut self.segments {
            segments.rewind()?;
            // Each line has its creator in the fifth column, and ends with the bytes in memory and in swap.
            let table = io::read_to_string(segments)?;
            let creator = self.segments_creator.map(|creator| creator.to_string());
            let is_own =
                |line: &&str| creator.is_none() || line.split_whitespace().nth(4) == creator.as_deref();
            let sizes = table.lines().filter(is_own).flat_map(|line| line.split_whitespace().rev().take(2));
            bytes += sizes.filter_map(|size| size.parse::<u64>().ok()).sum::<u64>();
        }
        Ok(bytes)
    }

    /// Returns whether the open file that /proc shows as `name` is in memory, where it may have no other
    /// name.
    pub(crate) fn is_in_memory(&self, name: &Path) -> bool {
        name.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
            || self.temporary.iter().any(|tree| name.starts_with(&tree.top))
    }
}

/// The private directories of a sandbox in `landlock_only` mode, on a tmpfs that the host uses too.
pub struct TemporaryTree {
    top: PathBuf,
    /// What the whole tmpfs held at the launch.
    bytes_at_launch: u64,
}

impl TemporaryTree {
    /// Returns `None` unless `top` is on a tmpfs.
    pub fn at(top: &Path) -> Option<Self> {
        rustix::fs::statfs(top).ok().filter(|found| found.f_type as u64 == TMPFS_MAGIC)?;
        Some(Self { top: top.to_owned(), bytes_at_launch: bytes_used(&rustix::fs::statvfs(top).ok()?) })
    }

    /// Adds the tree's files to `files`. If the command has made a directory unreadable, it also returns
    /// whatever else the tmpfs has gained since the launch.
    fn measure(&self, files: &mut FileSizes) -> io::Result<u64> {
        let mut waiting = vec![self.top.clone()];
        let mut found = FileSizes::new();
        let mut is_whole = true;
        let mut note_failure = |error: io::Error| is_whole &= error.kind() == io::ErrorKind::NotFound;
        while let Some(directory) = waiting.pop() {
            let entries = std::fs::read_dir(directory).map_err(&mut note_failure);
            for entry in entries.into_iter().flatten().flatten() {
                let Ok(file) = entry.metadata().map_err(&mut note_failure) else { continue };
                if file.is_dir() {
                    waiting.push(entry.path());
                }
                found.extend([identity_and_size(&file)]);
            }
        }
        let seen: u64 = found.values().sum();
        files.extend(found);
        if is_whole {
            return Ok(0);
        }
        Ok(bytes_used(&rustix::fs::statvfs(&self.top)?).saturating_sub(self.bytes_at_launch + seen))
    }
}

/// Returns a file's device and inode, and the bytes that it takes.
pub(crate) fn identity_and_size(file: &Metadata) -> ((u64, u64), u64) {
    ((file.dev(), file.ino()), file.blocks() * STAT_BLOCK_BYTES + BYTES_PER_FILE)
}

fn bytes_used(disk: &rustix::fs::StatVfs) -> u64 {
    (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * BYTES_PER_FILE
}
