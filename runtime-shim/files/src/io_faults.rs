//! Tells a file that is missing from one that could not be examined.
//!
//! Most failed lookups mean that the sandbox could not reach the file either, so it counts as missing. An I/O
//! error, or a lack of memory or descriptors, says nothing about the file. Taking it for missing could leave
//! it outside a rule, so such a fault is an error, and the launch or the `apply` is refused.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::Error;

const FAULTS: [Errno; 4] = [Errno::IO, Errno::NOMEM, Errno::MFILE, Errno::NFILE];

/// A lookup that failed for an I/O error, or for a lack of memory or descriptors.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot look at {}, so a rule on it might not hold: {errno}", path.display())]
pub struct IoFault {
    path: PathBuf,
    errno: Errno,
}

impl IoFault {
    /// Returns `None` if `errno` only means that the file is missing or out of reach.
    pub(crate) fn new(path: &Path, errno: Errno) -> Option<Self> {
        FAULTS.contains(&errno).then(|| Self { path: path.to_owned(), errno })
    }

    /// Returns the fault that `error` was converted from, if it was.
    pub fn within(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().cloned()
    }
}

impl From<IoFault> for io::Error {
    fn from(fault: IoFault) -> Self {
        Self::other(fault)
    }
}

/// Returns the result of a lookup of `path`, or `None` if it failed for any reason but an [`IoFault`].
pub fn ok_unless_fault<T>(lookup: io::Result<T>, path: &Path) -> Result<Option<T>, Error> {
    Ok(lookup.ok_unless_fault(path)?)
}

pub(crate) trait Lookup<T> {
    /// Works as `Result::ok` does for a lookup of `path`, but keeps a fault as an error.
    fn ok_unless_fault(self, path: &Path) -> Result<Option<T>, IoFault>;
}

impl<T, E: Into<io::Error>> Lookup<T> for Result<T, E> {
    fn ok_unless_fault(self, path: &Path) -> Result<Option<T>, IoFault> {
        self.map(Some).or_else(|error| {
            let fault = Errno::from_io_error(&error.into()).and_then(|errno| IoFault::new(path, errno));
            fault.map_or(Ok(None), Err)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failing_with(errno: Errno) -> Result<Option<()>, Error> {
        ok_unless_fault(Err(errno.into()), "/w/.env".as_ref())
    }

    #[test]
    fn only_a_fault_is_an_error() {
        assert_eq!(ok_unless_fault(Ok(7), "/w".as_ref()).unwrap(), Some(7));
        for errno in [Errno::NOENT, Errno::NOTDIR, Errno::ACCESS, Errno::LOOP] {
            assert_eq!(failing_with(errno).unwrap(), None, "{errno}");
        }
        for errno in [Errno::IO, Errno::NOMEM, Errno::MFILE, Errno::NFILE] {
            let expected = format!("cannot look at /w/.env, so a rule on it might not hold: {errno}");
            assert_eq!(failing_with(errno).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn a_fault_can_be_recovered_from_an_io_error() {
        let fault = IoFault::new("/w".as_ref(), Errno::IO).unwrap();
        assert_eq!(IoFault::within(&fault.clone().into()), Some(fault));
        assert_eq!(IoFault::within(&io::Error::other("git is missing")), None);
    }
}
