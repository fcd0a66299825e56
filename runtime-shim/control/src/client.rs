//! Sends requests to one supervisor over its control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::{ClientEvent, CommandEvent, Directory, Reply, Request};

/// A connection to the supervisor of a running sandbox.
pub struct Client {
    name: String,
    stream: BufReader<Receiver>,
}

/// Reads a connection, and keeps the descriptors that come with its bytes.
struct Receiver {
    socket: UnixStream,
    descriptors: Vec<OwnedFd>,
}

impl Read for Receiver {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            recvmsg(&self.socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for attached in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = attached {
                self.descriptors.extend(rights);
            }
        }
        Ok(received.bytes)
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket().as_fd()
    }
}

impl Client {
    /// Connects to the sandbox `name`, or fails with `NotFound` if it is not running. The socket of a dead
    /// supervisor is removed.
    pub fn connect(directory: &Directory, name: &str) -> io::Result<Self> {
        let absent = |why: String| io::Error::new(ErrorKind::NotFound, why);
        match directory.connect(name) {
            Ok(socket) => {
                let stream = BufReader::new(Receiver { socket, descriptors: Vec::new() });
                Ok(Self { name: name.to_owned(), stream })
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                directory.with_lock(|| Ok(directory.remove_dead_socket(name)))?;
                Err(absent(format!(
                    "the sandbox {name} is not running: its shim was killed, and the stale socket is now removed"
                )))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(absent(format!("no sandbox named {name} is running; `aee-shim ps` lists those that are")))
            }
            Err(error) => Err(io::Error::other(format!("cannot reach the sandbox {name}: {error}"))),
        }
    }

    /// Sends a request and waits for the reply. Fails with `TimedOut` if the supervisor is alive but silent.
    pub fn ask(&mut self, request: &Request, timeout: Duration) -> io::Result<Reply> {
        let mut line = String::new();
        self.socket().set_read_timeout(Some(timeout))?;
        let sent = self.socket().write_all((serde_json::to_string(request)? + "\n").as_bytes());
        let read = sent.and_then(|()| self.stream.read_line(&mut line));
        let name = &self.name;
        match read {
            Ok(1..) => Ok(serde_json::from_str(&line)?),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(io::Error::new(
                ErrorKind::TimedOut,
                format!(
                    "the shim of {name} does not answer; if it is suspended, it takes the request when it runs again"
                ),
            )),
            _ => Err(io::Error::other(format!(
                "the sandbox {name} hung up: it has ended, or this is another user or a sandbox, which it does not obey"
            ))),
        }
    }

    fn socket(&self) -> &UnixStream {
        &self.stream.get_ref().socket
    }

    /// Returns the descriptors that came with a reply.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.stream.get_mut().descriptors)
    }

    /// Returns whether a message has been read in part already, so that polling would not show it.
    pub fn has_read_ahead(&self) -> bool {
        !self.stream.buffer().is_empty()
    }

    /// Reads the next event of the command that has taken over this connection.
    pub fn next_event(&mut self) -> io::Result<CommandEvent> {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    pub fn send_event(&self, event: &ClientEvent) -> io::Result<()> {
        self.socket().write_all((serde_json::to_string(event)? + "\n").as_bytes())
    }

    /// Waits up to `timeout` for the supervisor to end, and returns whether it did.
    pub fn has_ended(&mut self, timeout: Duration) -> bool {
        let read = self.socket().set_read_timeout(Some(timeout)).and_then(|()| self.stream.read(&mut [0]));
        !read.is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
    }
}
