//! Tells one file from another, whatever its names.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, FileType, Mode, StatxFlags, StatxTimestamp, statx};
use serde::{Deserialize, Serialize};

/// The inode's number and its time of birth, so that a number that is used again is another file.
///
/// Where a file system keeps no such time, the device stands in. An overlay gives a file another device, and keeps the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId(u32, u64);

#[derive(Clone, Copy)]
pub struct FileFacts {
    pub id: FileId,
    pub kind: FileType,
    /// Without the kind.
    pub mode: u32,
    /// Its hard links.
    pub names: u32,
    pub mount: u64,
    /// It takes no room and is on no device, as the files of /proc are.
    pub may_be_virtual: bool,
    /// When its inode last changed, since 1970.
    pub changed: Duration,
}

/// Follows no link at the end of `path`. An empty one is `directory` itself.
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
        // An overlay may put its layer's number in the upper half.
        id: FileId(found.stx_ino as u32, origin),
        kind: FileType::from_raw_mode(found.stx_mode.into()),
        mode: Mode::from_raw_mode(found.stx_mode.into()).as_raw_mode(),
        names: found.stx_nlink,
        mount: found.stx_mnt_id,
        may_be_virtual: found.stx_dev_major == 0 && found.stx_blocks == 0,
        changed: time(found.stx_ctime),
    })
}
