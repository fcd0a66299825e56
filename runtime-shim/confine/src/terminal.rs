//! The sandbox's own pseudoterminal.
//!
//! The caller's terminal never gets inside, so nothing in the sandbox can type into it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags, openat};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, Winsize, tcsetattr, tcsetwinsize};

/// How to set up the sandbox's pseudoterminal.
pub struct Terminal {
    /// Which of standard input, output and error it replaces.
    pub streams: [bool; 3],
    pub modes: Termios,
    pub size: Winsize,
}

impl Terminal {
    /// Opens a terminal in `devpts`, and makes it init's controlling terminal and standard streams, which the
    /// command inherits. Returns the master side.
    pub(crate) fn install(&self, devpts: &OwnedFd) -> io::Result<OwnedFd> {
        let master = openat(devpts, "ptmx", OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
        unlockpt(&master)?;
        let slave =
            ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        tcsetattr(&slave, OptionalActions::Now, &self.modes)?;
        tcsetwinsize(&slave, self.size)?;
        let [input, output, error] = self.streams;
        rustix::process::ioctl_tiocsctty(&slave)?;
        if input {
            dup2_stdin(&slave)?;
        }
        if output {
            dup2_stdout(&slave)?;
        }
        if error {
            dup2_stderr(&slave)?;
        }
        Ok(master)
    }

    /// Returns a standard stream that is the terminal. Call it only after `install`.
    pub(crate) fn stream(&self) -> Option<BorrowedFd<'static>> {
        [stdin(), stdout(), stderr()]
            .into_iter()
            .zip(self.streams)
            .find_map(|(stream, replaced)| replaced.then_some(stream))
    }

    /// Makes the calling process's group the terminal's foreground process group.
    pub(crate) fn take_foreground(&self) -> rustix::io::Result<()> {
        self.stream().map_or(Ok(()), |stream| rustix::termios::tcsetpgrp(stream, rustix::process::getpid()))
    }
}
