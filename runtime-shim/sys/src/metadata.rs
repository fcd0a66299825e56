//! The results of the `stat` calls, as the bytes that the kernel writes.
//!
//! The broker copies them unchanged into the memory of the process that made the call.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

/// The size of the kernel's `struct statx`.
const STATX_BYTES: usize = 256;

pub fn stat_bytes(file: BorrowedFd<'_>) -> io::Result<[u8; size_of::<libc::stat>()]> {
    let mut bytes = [0; _];
    // SAFETY: `bytes` has the size that this call writes, at any alignment.
    check(unsafe { libc::syscall(libc::SYS_fstat, file.as_raw_fd(), bytes.as_mut_ptr()) }).map(|_| bytes)
}

pub fn statfs_bytes(file: BorrowedFd<'_>) -> io::Result<[u8; size_of::<libc::statfs>()]> {
    let mut bytes = [0; _];
    // SAFETY: `bytes` has the size that this call writes, at any alignment.
    check(unsafe { libc::syscall(libc::SYS_fstatfs, file.as_raw_fd(), bytes.as_mut_ptr()) }).map(|_| bytes)
}

/// Calls `statx` on `file` itself, with these `flags` and this `mask`.
pub fn statx_bytes(file: BorrowedFd<'_>, flags: i32, mask: u32) -> io::Result<[u8; STATX_BYTES]> {
    let mut bytes = [0; _];
    let flags = flags | libc::AT_EMPTY_PATH;
    // SAFETY: the path ends in NUL, and `bytes` has the size that this call writes, at any alignment.
    check(unsafe {
        libc::syscall(libc::SYS_statx, file.as_raw_fd(), c"".as_ptr(), flags, mask, bytes.as_mut_ptr())
    })
    .map(|_| bytes)
}
