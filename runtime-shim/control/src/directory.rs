//! Manages the directory that holds one user's control sockets and recent logs.
//!
//! A name is taken for as long as its socket accepts connections. A lock on the directory keeps the removal
//! of a dead socket from racing with a new claim to its name.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const MAX_NAME_BYTES: usize = 64;
const LOG_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// A name that is not safe to use as the name of a file.
#[derive(Debug, thiserror::Error)]
#[error("a name starts with a letter or digit, and has up to {MAX_NAME_BYTES} of those, `-`, `_` and `.`")]
pub struct InvalidName;

/// Returns `name` if it can name a sandbox, a layer or a snapshot.
pub fn check_name(name: &str) -> Result<String, InvalidName> {
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && name.len() <= MAX_NAME_BYTES { Ok(name.to_owned()) } else { Err(InvalidName) }
}

/// Returns a random name for a sandbox that was given none.
pub fn fresh_name() -> String {
    format!("run-{:08x}", RandomState::new().hash_one(()) as u32)
}

/// The directory of control sockets, which only its owner can use.
pub struct Directory {
    path: PathBuf,
    handle: File,
}

impl Directory {
    pub fn open(home: &Path) -> io::Result<Self> {
        let path = aee_files::control_directory(home);
        let opened = aee_files::create_private(&path).and_then(|()| File::open(&path)).and_then(|handle| {
            let is_private = handle.metadata()?.mode() & (Mode::RWXG | Mode::RWXO).bits() == 0;
            is_private
                .then_some(handle)
                .ok_or_else(|| io::Error::other("other users can use it; set its mode to 700"))
        });
        match opened {
            Ok(handle) => Ok(Self { path, handle }),
            Err(error) => Err(io::Error::other(format!(
                "cannot use {} for control sockets: {error}; XDG_RUNTIME_DIR chooses another place",
                path.display()
            ))),
        }
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.sock"))
    }

    /// Returns the path of the recent records of the runs with this name. It may be a link to their audit
    /// log.
    pub fn log(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.log"))
    }

    /// Returns the address of a name's socket. `sun_path` holds about a hundred bytes, so under a long home
    /// the address goes through the directory's descriptor.
    pub(crate) fn address(&self, name: &str) -> io::Result<SocketAddrUnix> {
        let short = || SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}.sock", self.handle.as_raw_fd()));
        Ok(SocketAddrUnix::new(self.socket(name)).or_else(|_| short())?)
    }

    /// Connects without waiting, even for a supervisor that is stopped.
    pub(crate) fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &self.address(name)?)?;
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false).map(|()| stream)
    }

    /// Runs `work` under the directory's lock, so that no other process claims or frees a name meanwhile.
    pub(crate) fn with_lock<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        // A lock belongs to an open file, so threads that shared one would not exclude each other.
        let handle = std::fs::File::from(rustix::fs::openat(
            &self.handle,
            ".",
            rustix::fs::OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        handle.lock()?;
        let result = work();
        handle.unlock().and(result)
    }

    /// Removes the name's socket if nothing listens on it, and returns whether it did. The lock must be held.
    pub(crate) fn remove_dead_socket(&self, name: &str) -> bool {
        self.connect(name).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
            && std::fs::remove_file(self.socket(name)).is_ok()
    }

    /// Returns the names that have a socket, sorted. Some of their supervisors may be dead.
    pub fn names(&self) -> Vec<String> {
        let named = |path: PathBuf| Some(path.file_name()?.to_str()?.strip_suffix(".sock")?.to_owned());
        let mut names: Vec<_> = self.entries().filter_map(named).collect();
        names.sort();
        names
    }

    /// Removes dead sockets, and the logs of names that have not run for a week.
    pub(crate) fn tidy(&self) {
        let is_old = |path: &PathBuf| {
            let written = path.symlink_metadata().and_then(|found| found.modified());
            written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LOG_RETENTION))
        };
        for path in self.entries().filter(is_old) {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            match file.strip_suffix(".log").or(file.strip_suffix(".log.1")) {
                Some(name) if self.connect(name).is_err() => drop(std::fs::remove_file(&path)),
                Some(_) => {}
                None => {
                    drop(self.with_lock(|| {
                        Ok(file.strip_suffix(".sock").map(|name| self.remove_dead_socket(name)))
                    }))
                }
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = PathBuf> + use<> {
        std::fs::read_dir(&self.path).into_iter().flatten().flatten().map(|entry| entry.path())
    }
}
