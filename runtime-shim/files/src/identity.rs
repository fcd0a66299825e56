//! Tells one file from another, whatever its names, with a single `statx`.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, FileType, Mode, StatxFlags, StatxTimestamp, statx};
use serde::{Deserialize, Serialize};

/// Identifies a file by its inode number and its birth time, so that a reused number is another file.
///
/// Where a file system keeps no birth time, the device stands in. The time is preferred because an overlay
/// gives a file another device, and keeps the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId(u32, u64);

/// What `statx` says about a file.
#[derive(Clone, Copy)]
pub struct FileFacts {
    pub id: FileId,
    pub kind: FileType,
    /// The permission bits, without the file type.
    pub mode: u32,
    /// The number of hard links.
    pub names: u32,
    /// The ID of the mount that it is on.
    pub mount: u64,
    /// The file has no blocks and is on no block device, like the files of /proc.
    pub may_be_virtual: bool,
    /// The inode's change time, since 1970.
    pub changed: Duration,
}

/// Examines `path` in `directory`, and follows no link at its end. An empty path means `directory` itself.
pub fn facts(directory: impl AsFd, path: impl AsRef<Path>) -> rustix::io::Result<FileFacts> {
    let wanted = StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::NLINK | StatxFlags::INO;
    let wanted = wanted | StatxFlags::CTIME | StatxFlags::BTIME | StatxFlags::MNT_ID | StatxFlags::BLOCKS;
    let found = statx(directory, path.as_ref(), AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, wanted)?;
    let time = |time: StatxTimestamp| Duration::new(time.tv_sec.max(0).cast_unsigned(), time.tv_nsec);
    let origin = if StatxFlags::from_bits_retain(found.stx_mask).contains(StatxFlags::BTIME) {
        time(found.stx_btime).as_nanos() as u64
    } else {
        rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor)
    };
    Ok(FileFacts {
        // Only the lower half of the inode number is used, since an overlay may put its layer's number in the
        // upper half.
        id: FileId(found.stx_ino as u32, origin),
        kind: FileType::from_raw_mode(found.stx_mode.into()),
        mode: Mode::from_raw_mode(found.stx_mode.into()).as_raw_mode(),
        names: found.stx_nlink,
        mount: found.stx_mnt_id,
        may_be_virtual: found.stx_dev_major == 0 && found.stx_blocks == 0,
        changed: time(found.stx_ctime),
    })
}
