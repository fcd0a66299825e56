//! Opens an agent's socket, and carries whole messages over it within a time and a size.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::wire::strings;

/// A peer has this long for each message. That is also the time to touch a hardware key, or to confirm a prompt.
pub const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `work` with an address for `path`. `sun_path` holds about a hundred bytes, so a longer path goes
/// through its directory's descriptor.
fn with_address<T>(path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match path.parent().zip(path.file_name()) {
        Some((above, name)) if SocketAddrUnix::new(path).is_err() => {
            let directory = File::open(above)?;
            work(&Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
        }
        _ => work(path),
    }
}

pub fn listen(path: &Path) -> io::Result<UnixListener> {
    with_address(path, |address| UnixListener::bind(address))
}

pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // This also bounds the wait for an agent whose queue of connections is full.
    set_socket_timeout(&socket, Timeout::Send, Some(MESSAGE_TIMEOUT))?;
    with_address(path, |address| Ok(rustix::net::connect(&socket, &SocketAddrUnix::new(address)?)?))?;
    Ok(socket.into())
}

pub fn send(mut stream: &UnixStream, message: &[u8]) -> io::Result<()> {
    stream.set_write_timeout(Some(MESSAGE_TIMEOUT))?;
    stream.write_all(&strings(&[message]))
}

/// Returns the next message without its length. Fails if it is longer than `max_bytes`, or is late.
pub fn receive(stream: &UnixStream, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut timed = TimedReader { stream, deadline: Instant::now() + MESSAGE_TIMEOUT };
    let mut length = [0; size_of::<u32>()];
    timed.read_exact(&mut length)?;
    let length = usize::try_from(u32::from_be_bytes(length)).ok().filter(|length| *length <= max_bytes);
    let mut message = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    timed.read_exact(&mut message).map(|()| message)
}

/// Reads until a deadline, so that a peer gains no time by sending one byte after another.
struct TimedReader<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
}

impl Read for TimedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.stream.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        self.stream.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}
