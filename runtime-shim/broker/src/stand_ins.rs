//! What has a fixed place among the host's files, and must still be the sandbox's own: /dev/shm and its terminals.
//!
//! Any other path goes on, and Landlock decides it.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::{DONE, GO_ON, Reply, returns};

/// TIOCGPTPEER.
pub const OPEN_PEER: u32 = 0x5441;

pub struct StandIns {
    pub shared_memory: Option<PathBuf>,
    pub terminals: bool,
}

impl StandIns {
    pub fn reply(&self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        let at = usize::from(name.ends_with("at"));
        let shared = |position| self.shared(&caller.text(caller.word(position)).ok()?);
        let reply = match name {
            "open" | "openat" => self.open(caller, at),
            "link" | "linkat" => {
                shared(at).zip(shared(2 * at + 1)).map(|(old, new)| fs::link(old, new).and(DONE))
            }
            "unlink" | "unlinkat" => shared(at).map(|file| fs::unlink(file).and(DONE)),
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
        if let Some(file) = self.shared(&path) {
            let kept = flags & (OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC);
            let mode = Mode::from_raw_mode(caller.word(at + 2) as u32 & 0o777);
            return Some(open_for(caller, &file, kept, mode, flags));
        }
        // C's `tmpfile` does not go by TMPDIR.
        if path.as_os_str() == "/tmp" && flags.contains(OFlags::TMPFILE) {
            let (kept, mode) = (OFlags::TMPFILE | OFlags::EXCL, Mode::RUSR | Mode::WUSR);
            return Some(open_for(caller, self.directory()?, kept, mode, flags));
        }
        let index = path.strip_prefix("/dev/pts").ok()?.to_str()?;
        let descriptors = std::fs::read_dir(caller.entry("fd")).ok()?.flatten();
        let mut masters = descriptors.filter_map(|entry| entry.file_name().into_string().ok());
        let master = masters.find(|fd| terminal_index(caller, fd).is_some_and(|own| own == index))?;
        self.terminal(caller, &master, index, flags)
    }

    /// The sandbox has no right in that directory, so it holds only the files that were made here.
    fn shared(&self, path: &Path) -> Option<PathBuf> {
        let name = path.file_name().filter(|_| path.parent() == Some("/dev/shm".as_ref()))?;
        Some(self.directory()?.join(name))
    }

    fn directory(&self) -> Option<&Path> {
        let directory = self.shared_memory.as_deref()?;
        let _ = std::fs::DirBuilder::new().mode(0o700).create(directory);
        Some(directory)
    }

    /// Opens the other side of a terminal whose master the caller holds.
    fn terminal(&self, caller: &Caller<'_>, master: &str, index: &str, flags: OFlags) -> Option<Reply> {
        let open = || {
            let own = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC | (flags & OFlags::NONBLOCK);
            let other_side = fs::open(format!("/dev/pts/{index}"), own, Mode::empty())?;
            // While that is open, the number can go to no other terminal.
            terminal_index(caller, master).filter(|still| still == index).ok_or(Errno::IO)?;
            returns(caller.give(other_side, None, flags.contains(OFlags::CLOEXEC))? as usize)
        };
        self.terminals.then(open)
    }
}

fn flags(caller: &Caller<'_>, position: usize) -> OFlags {
    OFlags::from_bits_retain(caller.word(position) as u32)
}

fn open_for(caller: &Caller<'_>, file: &Path, kept: OFlags, mode: Mode, flags: OFlags) -> Reply {
    let file = fs::open(file, kept | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode)?;
    returns(caller.give(file, None, flags.contains(OFlags::CLOEXEC))? as usize)
}

/// `None` unless the descriptor is a terminal's master.
fn terminal_index(caller: &Caller<'_>, fd: &str) -> Option<String> {
    let facts = std::fs::read_to_string(caller.entry(format_args!("fdinfo/{fd}"))).ok()?;
    facts.lines().find_map(|line| line.strip_prefix("tty-index:")).map(|index| index.trim().to_owned())
}
