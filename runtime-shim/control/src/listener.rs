//! Binds a supervisor's control socket, which is also its claim to the name, and checks who connects to it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::fs::Mode;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags};

use crate::Directory;

/// About one supervisor in this many tidies the directory when it ends.
const TIDY_EVERY: u32 = 32;
const BACKLOG: i32 = 128;

/// A listening control socket. Dropping it frees the name.
pub struct Listener {
    pub directory: Directory,
    pub name: String,
    socket: UnixListener,
}

impl Listener {
    /// Takes `name`. Fails with `AddrInUse` if a running sandbox has it.
    pub fn claim(directory: Directory, name: &str) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // The file that `bind` creates takes its mode from the socket.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        let bound = directory.with_lock(|| {
            directory.remove_dead_socket(name);
            rustix::net::bind(&socket, &directory.address(name)?)?;
            Ok(rustix::net::listen(&socket, BACKLOG)?)
        });
        bound.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => io::Error::new(
                error.kind(),
                format!("a sandbox named {name} is running; choose another name, or end it with: aee-shim kill {name}"),
            ),
            _ => io::Error::other(format!("cannot create {}: {error}", directory.socket(name).display())),
        })?;
        Ok(Self { directory, name: name.to_owned(), socket: socket.into() })
    }

    /// Accepts a connection, unless the caller is another user or is in a sandbox.
    ///
    /// A caller in a sandbox is in a PID namespace below ours. In `landlock_only` mode it is not, but then
    /// its shim connects for it, from a socket that is bound to a name.
    pub fn accept(&self) -> Option<UnixStream> {
        let (stream, _) = self.socket.accept().ok().filter(|(_, from)| from.is_unnamed())?;
        let (peer_pid, peer_uid) = aee_sys::peer_of(stream.as_fd()).ok()?;
        let is_outside = pid_namespace_depth(peer_pid?)? == pid_namespace_depth(rustix::process::getpid())?;
        (is_outside && peer_uid == rustix::process::geteuid().as_raw()).then_some(stream)
    }
}

/// Returns the number of PID namespaces in which a process has an ID.
fn pid_namespace_depth(process: Pid) -> Option<usize> {
    let handle = rustix::process::pidfd_open(process, PidfdFlags::empty()).ok()?;
    let fdinfo = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd())).ok()?;
    let ids = fdinfo.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    (!ids.contains('-')).then(|| ids.split_whitespace().count())
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.directory.socket(&self.name));
        if std::process::id().is_multiple_of(TIDY_EVERY) {
            self.directory.tidy();
        }
    }
}
