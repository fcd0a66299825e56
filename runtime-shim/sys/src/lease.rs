//! Asks the kernel whether anyone has a file open for writing.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::check;

/// The `fcntl` command that chooses the signal by which a lease's holder is told of a writer.
const F_SETSIG: libc::c_int = 10;

/// Succeeds if no process has the file open or mapped for writing, since only then is a lease to read it granted.
/// `file` is open for reading only, and closing it here gives the lease up.
pub fn demand_no_writer(file: OwnedFd) -> io::Result<()> {
    // A writer that comes meanwhile would otherwise end this process with SIGIO.
    for (command, argument) in [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, libc::F_RDLCK)] {
        // SAFETY: each of these commands takes an integer, and touches no memory.
        check(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })?;
    }
    Ok(())
}
