//! The error of this crate: which step of the set-up failed, and with what errno.
//!
//! A failure crosses a channel as JSON. The steps that the supervisor must recognise are therefore told apart
//! by their text, and are constants here.

use std::path::Path;
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub const NAMESPACES: &str = "create the sandbox's namespaces";
/// This step and the next four are the first use of each kind of system call that a sandbox is built with.
pub const TMPFS: &str = "mount a tmpfs";
pub const ROOT: &str = "create the root";
pub const CHROOT: &str = "enter the new root";
pub const PROCESSES: &str = "mount a /proc of the sandbox's own";
pub const DESCRIPTORS: &str = "borrow a process's descriptor";
pub const DIRECTORY: &str = "enter";

/// A step that failed. It is shown as "cannot STEP: ERROR".
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// What was attempted, in words that complete "cannot ...".
    pub step: String,
    pub errno: i32,
}

impl Failure {
    pub fn errno(&self) -> Errno {
        Errno::from_raw_os_error(self.errno)
    }

    pub fn is_of_namespaces(&self) -> bool {
        self.step == NAMESPACES
    }

    /// Returns whether the host gives this user no working namespaces. No file that an earlier sandbox left
    /// can cause such a failure.
    pub fn is_of_host(&self) -> bool {
        let refused = matches!(self.errno(), Errno::PERM | Errno::ACCESS | Errno::NOSYS);
        self.is_of_namespaces()
            || (refused && [TMPFS, ROOT, CHROOT, PROCESSES, DESCRIPTORS].contains(&self.step.as_str()))
    }

    /// Returns whether the command's working directory could not be entered.
    pub fn is_of_directory(&self) -> bool {
        self.step.strip_prefix(DIRECTORY).is_some_and(|path| path.starts_with(" /"))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.step, io::Error::from_raw_os_error(self.errno))
    }
}

impl std::error::Error for Failure {}

/// Turns an I/O error into a [`Failure`] by naming its step. An error without an errno becomes `EINVAL`.
pub trait Context<T>: Sized {
    fn step(self, step: impl fmt::Display) -> Result<T, Failure>;

    /// Names a step that acted on `path`.
    fn at(self, step: &str, path: &Path) -> Result<T, Failure> {
        self.step(format_args!("{step} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn step(self, step: impl fmt::Display) -> Result<T, Failure> {
        let errno = |error: E| error.into().raw_os_error().unwrap_or(Errno::INVAL.raw_os_error());
        self.map_err(|error| Failure { step: step.to_string(), errno: errno(error) })
    }
}
