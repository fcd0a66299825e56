//! Remembers a look at the host's files that failed for a fault of the host's.
//!
//! Everywhere else, a file that cannot be looked at counts as missing. A rule would then leave it uncovered, so no command may start and no layer be applied.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::io::Errno;

use crate::Error;

const FAULTS: [Errno; 4] = [Errno::IO, Errno::NOMEM, Errno::MFILE, Errno::NFILE];

static FIRST: OnceLock<(PathBuf, Errno)> = OnceLock::new();

pub fn is_fault(errno: Errno) -> bool {
    FAULTS.contains(&errno)
}

/// Fails if any look so far has.
pub fn check_io_faults() -> Result<(), Error> {
    FIRST.get().map_or(Ok(()), |(path, errno)| Err(Error::Unseen(path.display().to_string(), *errno)))
}

pub trait Noted<T> {
    /// As `ok`, for a look at `path`.
    fn noted(self, path: &Path) -> Option<T>;
}

impl<T, E: Into<io::Error>> Noted<T> for Result<T, E> {
    fn noted(self, path: &Path) -> Option<T> {
        let note = |error: E| {
            let fault = Errno::from_io_error(&error.into()).filter(|errno| is_fault(*errno));
            fault.map(|errno| FIRST.get_or_init(|| (path.to_owned(), errno)))
        };
        self.map_err(note).ok()
    }
}
