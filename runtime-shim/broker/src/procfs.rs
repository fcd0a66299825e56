//! Looks up threads and descriptors in procfs.
//!
//! A thread's ID can be reused at any time, and nothing here checks for that. `Caller` does.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, open, openat};
use rustix::io::Errno;

/// How much of a file in procfs is read at once.
const PROCFS_READ_BYTES: usize = 4096;

/// The procfs in which threads have the IDs that seccomp notifications carry. The sandbox need not have one
/// in view.
static PROCFS_ROOT: OnceLock<OwnedFd> = OnceLock::new();

/// Chooses the procfs in which threads are looked up. Only the first call has an effect.
pub fn set_procfs_root(procfs: OwnedFd) {
    let _ = PROCFS_ROOT.set(procfs);
}

/// Returns the procfs that was chosen, or else `/proc`.
pub fn procfs_root() -> Result<BorrowedFd<'static>, Errno> {
    if PROCFS_ROOT.get().is_none() {
        set_procfs_root(open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    }
    PROCFS_ROOT.get().map(AsFd::as_fd).ok_or(Errno::NOENT)
}

/// Reads one of a thread's files in procfs, such as `status`.
pub fn read_thread_file(thread: impl std::fmt::Display, name: &str) -> Result<String, Errno> {
    let file = openat(procfs_root()?, format!("{thread}/{name}"), OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::with_capacity(PROCFS_READ_BYTES);
    // Procfs gives whole lines, so a read that leaves much room has reached the end.
    while rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))? > PROCFS_READ_BYTES / 2 {
        bytes.reserve(PROCFS_READ_BYTES);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Parses the number that follows `name` in a file such as `status` or `fdinfo`.
pub fn procfs_field(status: &str, name: &str, radix: u32) -> Option<u64> {
    status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(name)?.trim(), radix).ok())
}

/// Returns the device number of a thread's controlling terminal, or 0 if it has none.
pub fn terminal_of(thread: impl std::fmt::Display) -> Option<u64> {
    // `tty_nr` is the fifth field after the program's name, which is in parentheses.
    const TTY_NR: usize = 4;
    read_thread_file(thread, "stat").ok()?.rsplit(')').next()?.split_whitespace().nth(TTY_NR)?.parse().ok()
}

/// Returns the inode of the socket at a thread's descriptor.
pub fn socket_at(thread: u32, fd: impl std::fmt::Display) -> Result<u64, Errno> {
    match rustix::fs::stat(format!("/proc/{thread}/fd/{fd}")) {
        Ok(found) if FileType::from_raw_mode(found.st_mode) == FileType::Socket => Ok(found.st_ino),
        Ok(_) => Err(Errno::NOTSOCK),
        Err(errno) => Err(if errno == Errno::NOENT { Errno::BADF } else { errno }),
    }
}

/// Returns the `st_mode` of the file behind a thread's descriptor, including its type.
pub fn descriptor_mode(thread: u32, fd: i32) -> Result<u32, Errno> {
    Ok(rustix::fs::statat(procfs_root()?, format!("{thread}/fd/{fd}"), AtFlags::empty())?.st_mode)
}

/// Returns a path in procfs that leads to the very file behind one of our own descriptors.
pub fn magic_link_to(handle: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}
