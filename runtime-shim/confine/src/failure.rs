//! A set-up step that failed.

use std::path::Path;
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub const NAMESPACES: &str = "create the sandbox's namespaces";
/// The first use of each kind of call that a root is built with.
pub const TMPFS: &str = "mount a tmpfs";
pub const ROOT: &str = "create the root";
pub const CHROOT: &str = "enter the new root";
pub const PROCESSES: &str = "mount a /proc of the sandbox's own";
pub const DESCRIPTORS: &str = "borrow a process's descriptor";
pub const DIRECTORY: &str = "enter";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// Completes "cannot ...".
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

    /// The host gives this user no working namespaces. No file that a sandbox leaves can cause this.
    pub fn is_of_host(&self) -> bool {
        let refused = matches!(self.errno(), Errno::PERM | Errno::ACCESS | Errno::NOSYS);
        self.is_of_namespaces()
            || (refused && [TMPFS, ROOT, CHROOT, PROCESSES, DESCRIPTORS].contains(&self.step.as_str()))
    }

    /// The command's own directory could not be entered.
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

pub trait Context<T>: Sized {
    fn step(self, step: impl fmt::Display) -> Result<T, Failure>;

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
