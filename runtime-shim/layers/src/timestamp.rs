//! Inode change times, which show whether the host has touched a file since a run began.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// A time as seconds and nanoseconds since 1970.
pub type Timestamp = (i64, i64);

/// Returns the inode's change time, which a rename also advances, and which nobody can set back.
pub fn change_time(found: &Metadata) -> Timestamp {
    (found.ctime(), found.ctime_nsec())
}

pub fn now() -> Timestamp {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since.as_secs().cast_signed(), since.subsec_nanos().into())
}
