//! Leaves the host's processes and terminals out of the listings of /proc and /dev/pts.
//!
//! Such a directory gets a descriptor in a range of its own, so that no other listing waits for the broker. A
//! copy at another number lists every name, though nothing can be learned of what the names stand for.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aee_sys::Answer;
use foldhash::HashMap;
use rustix::fs::{RawDir, RawDirEntry, SeekFrom, seek};
use rustix::io::Errno;

use crate::caller::{Caller, descriptor_entry};
use crate::files::{CONTINUE_CALL, Outcome, Request};
use crate::lock;

/// Filtered directories get descriptors in this range, so that the seccomp filter can recognise calls on
/// them.
pub const LISTINGS: Range<i32> = 736..752;
const MAX_REMEMBERED: usize = 1024;
const MAX_BATCH_BYTES: usize = 32 << 10;
/// The size of a `linux_dirent64` without its name.
const HEADER_BYTES: usize = 19;
/// A `d_type` is the top four bits of a mode.
const S_IFMT_SHIFT: u32 = 12;

/// An open directory, whose offset the caller's copy shares, and its path.
type Listing = (OwnedFd, PathBuf);

/// The filtered directories that callers have open, by process and descriptor.
#[derive(Default)]
pub struct Listings(Mutex<HashMap<(u64, i32), Arc<Listing>>>);

impl Listings {
    pub fn give(&self, caller: &Caller<'_>, directory: OwnedFd, path: &Path, close_on_exec: bool) -> Outcome {
        let process = caller.process_id()?;
        let fd = caller.give_within(&directory, LISTINGS, close_on_exec)?;
        let mut open = lock(&self.0);
        if open.len() < MAX_REMEMBERED {
            open.insert((process, fd), Arc::new((directory, path.to_owned())));
        }
        Ok(Some(Answer::Return(fd.into())))
    }

    pub fn forget(&self, process: u32) {
        lock(&self.0).retain(|(owner, _), _| *owner != u64::from(process));
    }
}

/// Serves `getdents64` on a descriptor in `LISTINGS`, which may also be an ordinary directory's.
pub fn list(request: &Request<'_>) -> Outcome {
    let root = request.root()?;
    let caller = request.caller;
    let key = (caller.process_id()?, caller.int_arg(0));
    let listing = lock(&root.listings.0).get(&key).cloned();
    let is_still_there =
        |(_, path): &&Listing| caller.read_proc_link(descriptor_entry(key.1)).as_ref() == Ok(path);
    let Some((directory, path)) = listing.as_deref().filter(is_still_there) else { return CONTINUE_CALL };
    let mut position = seek(directory, SeekFrom::Current(0))?;
    let mut buffer = vec![MaybeUninit::uninit(); MAX_BATCH_BYTES];
    let mut records = Vec::new();
    let mut entries = RawDir::new(directory, &mut buffer);
    let room = caller.arg(2) as u32 as usize;
    let mut is_full = false;
    while let Some(entry) = entries.next().transpose()? {
        if !root.hides(&path.join(std::ffi::OsStr::from_bytes(entry.file_name().to_bytes()))) {
            let record = record(&entry);
            is_full = records.len() + record.len() > room;
            if is_full {
                break;
            }
            records.extend(record);
        }
        position = entry.next_entry_cookie();
    }
    seek(directory, SeekFrom::Start(position))?;
    if is_full && records.is_empty() {
        return Err(Errno::INVAL.into());
    }
    caller.memory.write_from_init(caller.arg(1), &records)?;
    Ok(Some(Answer::Return(records.len() as i64)))
}

/// Encodes an entry as a `linux_dirent64`.
fn record(entry: &RawDirEntry<'_>) -> Vec<u8> {
    let name = entry.file_name().to_bytes_with_nul();
    let length = (HEADER_BYTES + name.len()).next_multiple_of(size_of::<u64>());
    let inode = entry.ino().to_ne_bytes();
    let next = entry.next_entry_cookie().to_ne_bytes();
    let kind = (entry.file_type().as_raw_mode() >> S_IFMT_SHIFT) as u8;
    let mut record = [&inode[..], &next, &(length as u16).to_ne_bytes(), &[kind], name].concat();
    record.resize(length, 0);
    record
}
