//! Tells the sandbox's own pseudoterminals from the others in the host's /dev/pts, in `landlock_only` mode.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aee_files::facts;
use foldhash::HashMap;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::caller::O_PATH_FLAGS;
use crate::files::{CONTINUE_CALL, Outcome, Request};
use crate::lock;
use crate::procfs::{procfs_field, read_thread_file, terminal_of};

/// The `TIOCGPTPEER` ioctl, which opens the other side of a pseudoterminal.
pub const OPEN_PEER: u32 = 0x5441;
const DIRECTORY: &str = "/dev/pts";

/// The sandbox's pseudoterminals, each with a descriptor of its node. The node is removed with the terminal,
/// before its number can go to another.
pub struct Terminals(Mutex<HashMap<PathBuf, OwnedFd>>);

impl Terminals {
    /// Starts with the terminal that init has made for the command, if there is one.
    pub fn new() -> Self {
        let terminals = Self(Mutex::default());
        for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
            if rustix::termios::tcgetsid(stream).is_ok()
                && let Ok(path) = std::fs::read_link(crate::procfs::magic_link_to(&stream))
            {
                terminals.add(path);
            }
        }
        terminals
    }

    /// Call with each file that the broker has opened at `path`, before the caller has it.
    pub fn note_opened(&self, path: &Path, file: &OwnedFd) {
        if path.starts_with(DIRECTORY)
            && let Ok(name) = rustix::pty::ptsname(file, Vec::new())
        {
            self.add(name.to_string_lossy().into_owned().into());
        }
    }

    fn add(&self, path: PathBuf) {
        if let Ok(node) = rustix::fs::open(&path, O_PATH_FLAGS, Mode::empty()) {
            lock(&self.0).insert(path, node);
        }
    }

    pub fn is_pseudoterminal(path: &Path) -> bool {
        path.parent() == Some(DIRECTORY.as_ref()) && !path.ends_with("ptmx")
    }

    pub fn is_foreign(&self, path: &Path) -> bool {
        let is_alive = |node: &OwnedFd| facts(node, "").is_ok_and(|found| found.names > 0);
        Self::is_pseudoterminal(path) && !lock(&self.0).get(path).is_some_and(is_alive)
    }
}

impl Request<'_> {
    /// Returns whether the caller leads a session with no controlling terminal, and so takes the first that
    /// it opens.
    pub(super) fn takes_the_next_terminal(&self) -> bool {
        let thread = self.caller.call.thread;
        let session =
            Pid::from_raw(thread.cast_signed()).and_then(|thread| rustix::process::getsid(Some(thread)).ok());
        terminal_of(thread) == Some(0)
            && session.map(|leader| leader.as_raw_pid() as u64) == self.caller.process_id().ok()
            && self.is_traced()
    }
}

/// Opens the other side of a terminal whose master the caller holds. Landlock lets only the broker do that.
pub fn open_peer(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let caller = request.caller;
    let facts =
        read_thread_file(caller.call.thread, &format!("fdinfo/{}", caller.int_arg(0))).unwrap_or_default();
    let Some(index) = procfs_field(&facts, "tty-index:", 10) else { return CONTINUE_CALL };
    let found = files.find(
        caller,
        0,
        &Path::new(DIRECTORY).join(index.to_string()),
        crate::files::LastComponent::NoFollow,
    )?;
    let flags = OFlags::from_bits_retain(caller.arg(2) as u32);
    let peer =
        files.reopen(found.file.as_ref().ok_or(Errno::IO)?, flags & (OFlags::ACCMODE | OFlags::NONBLOCK))?;
    Ok(caller.answer_with_file(peer, flags.contains(OFlags::CLOEXEC))?)
}
