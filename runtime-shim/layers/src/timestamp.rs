//! Inode change times, which show whether the host has touched a file since a run began.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// Seconds and nanoseconds.
pub type Timestamp = (i64, i64);

/// The inode's change time, which a rename also moves on, and which nobody can set back.
pub fn change_time(found: &Metadata) -> Timestamp {
    (found.ctime(), found.ctime_nsec())
}

pub fn now() -> Timestamp {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since.as_secs().cast_signed(), since.subsec_nanos().into())
}
