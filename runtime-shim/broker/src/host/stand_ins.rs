//! What has a fixed place among the host's files, and must still be the sandbox's own: /dev/shm and its terminals.
//!
//! Any other path goes on, and Landlock decides it. An open that does not write does not, since a rule may deny what it comes to name.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::host::shared_memory::{SharedMemory, unnamed_file};
use crate::{DONE, GO_ON, Reply, returns};

/// TIOCGPTPEER.
pub const OPEN_PEER: u32 = 0x5441;

pub struct StandIns {
    pub shared_memory: Option<SharedMemory>,
    pub terminals: bool,
}

impl StandIns {
    pub fn reply(&self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        let at = usize::from(name.ends_with("at"));
        let shared = |position| self.shared(&caller.text(caller.word(position)).ok()?);
        let reply = match name {
            "open" | "openat"
                if ![OFlags::WRONLY, OFlags::RDWR].contains(&(flags(caller, at + 1) & OFlags::ACCMODE)) =>
            {
                self.open(caller, at).or(Some(Err(Errno::ACCESS)))
            }
            "open" | "openat" => self.open(caller, at),
            "link" | "linkat" => shared(at)
                .zip(shared(2 * at + 1))
                .map(|((memory, old), (_, new))| memory.link(&old, &new).and(DONE)),
            "unlink" | "unlinkat" => shared(at).map(|(memory, name)| memory.unlink(&name).and(DONE)),
            "ioctl" => {
                let master = caller.int(0).to_string();
                terminal_index(caller, &master)
                    .and_then(|index| self.terminal(caller, &master, &index, flags(caller, 2)))
            }
            _ => return None,
        };
        Some(reply.unwrap_or(GO_ON))
    }

    fn open(&self, caller: &Caller<'_>, at: usize) -> Option<Reply> {
        let (path, flags) = (caller.text(caller.word(at)).ok()?, flags(caller, at + 1));
        if let Some((memory, name)) = self.shared(&path) {
            let mode = Mode::from_raw_mode(caller.word(at + 2) as u32 & 0o777);
            return Some(memory.open(&name, flags, mode).and_then(|file| give(caller, file, flags)));
        }
        // C's `tmpfile` does not go by TMPDIR.
        if path.as_os_str() == "/tmp" && flags.contains(OFlags::TMPFILE) && self.shared_memory.is_some() {
            return Some(unnamed_file().and_then(|file| give(caller, file, flags)));
        }
        if path.as_os_str() == "/dev/tty" && self.terminals {
            let own = OFlags::NOCTTY | OFlags::CLOEXEC | (flags & (OFlags::ACCMODE | OFlags::NONBLOCK));
            let opened = fs::open(caller.controlling_terminal()?, own, Mode::empty());
            return Some(opened.and_then(|terminal| give(caller, terminal, flags)));
        }
        let index = path.strip_prefix("/dev/pts").ok()?.to_str()?;
        let descriptors = std::fs::read_dir(caller.entry("fd")).ok()?.flatten();
        let mut masters = descriptors.filter_map(|entry| entry.file_name().into_string().ok());
        let master = masters.find(|fd| terminal_index(caller, fd).is_some_and(|own| own == index))?;
        self.terminal(caller, &master, index, flags)
    }

    /// `None` unless the path names an entry of the sandbox's own /dev/shm.
    fn shared(&self, path: &Path) -> Option<(&SharedMemory, OsString)> {
        let name = path.file_name().filter(|_| path.parent() == Some("/dev/shm".as_ref()))?;
        Some((self.shared_memory.as_ref()?, name.to_owned()))
    }

    /// Opens the other side of a terminal whose master the caller holds.
    fn terminal(&self, caller: &Caller<'_>, master: &str, index: &str, flags: OFlags) -> Option<Reply> {
        let open = || {
            let own = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC | (flags & OFlags::NONBLOCK);
            let other_side = fs::open(format!("/dev/pts/{index}"), own, Mode::empty())?;
            // While that is open, the number can go to no other terminal.
            terminal_index(caller, master).filter(|still| still == index).ok_or(Errno::IO)?;
            give(caller, other_side, flags)
        };
        self.terminals.then(open)
    }
}

fn flags(caller: &Caller<'_>, position: usize) -> OFlags {
    OFlags::from_bits_retain(caller.word(position) as u32)
}

fn give(caller: &Caller<'_>, file: impl AsFd, flags: OFlags) -> Reply {
    returns(caller.give(file, None, flags.contains(OFlags::CLOEXEC))? as usize)
}

/// `None` unless the descriptor is a terminal's master.
fn terminal_index(caller: &Caller<'_>, fd: &str) -> Option<String> {
    let facts = std::fs::read_to_string(caller.entry(format_args!("fdinfo/{fd}"))).ok()?;
    facts.lines().find_map(|line| line.strip_prefix("tty-index:")).map(|index| index.trim().to_owned())
}
