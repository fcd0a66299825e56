//! The sandbox's own pseudoterminal.
//!
//! The caller's terminal never gets inside, so nothing in the sandbox can type into it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags, openat};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
use rustix::termios::{
    InputModes, OptionalActions, OutputModes, Termios, Winsize, tcgetattr, tcsetattr, tcsetwinsize,
};
use serde::{Deserialize, Serialize};

const MASTER_FLAGS: OFlags = OFlags::RDWR.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// How to set up the sandbox's pseudoterminal.
pub struct Terminal {
    /// Which of standard input, output and error it replaces.
    pub streams: [bool; 3],
    pub modes: Termios,
    pub size: Winsize,
}

/// The terminal that a command of the launcher's is to have.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TerminalRequest {
    /// Which of standard input, output and error it replaces.
    pub streams: [bool; 3],
    pub rows: u16,
    pub columns: u16,
}

impl TerminalRequest {
    /// Opens a terminal as any program inside would, and gives it to the calling process, which must lead a
    /// session. Returns the master side.
    pub(crate) fn install(self) -> io::Result<OwnedFd> {
        let master = rustix::fs::open("/dev/ptmx", MASTER_FLAGS, Mode::empty())?;
        let mut modes = tcgetattr(&master)?;
        modes.input_modes |= InputModes::IUTF8;
        let size = Winsize { ws_row: self.rows, ws_col: self.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Terminal::new(self.streams, modes, size).take_slave_of(master)
    }
}

impl Terminal {
    pub fn new(streams: [bool; 3], mut modes: Termios, size: Winsize) -> Self {
        if !matches!(streams, [true, true, _]) {
            // Others write to the caller's terminal too, so that one keeps translating line ends.
            modes.output_modes -= OutputModes::OPOST;
        }
        Self { streams, modes, size }
    }

    /// Opens a terminal in `devpts`, and makes it init's controlling terminal and standard streams, which the
    /// command inherits. Returns the master side.
    pub(crate) fn install(&self, devpts: &OwnedFd) -> io::Result<OwnedFd> {
        self.take_slave_of(openat(devpts, "ptmx", MASTER_FLAGS, Mode::empty())?)
    }

    fn take_slave_of(&self, master: OwnedFd) -> io::Result<OwnedFd> {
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
