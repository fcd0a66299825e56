//! Sends requests to one supervisor over its control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::{Directory, Reply, Request};

/// A connection to the supervisor of a running sandbox.
pub struct Client {
    name: String,
    stream: BufReader<UnixStream>,
}

impl Client {
    /// Connects to the sandbox `name`, or fails with `NotFound` if it is not running. The socket of a dead
    /// supervisor is removed.
    pub fn connect(directory: &Directory, name: &str) -> io::Result<Self> {
        let absent = |why: String| io::Error::new(ErrorKind::NotFound, why);
        match directory.connect(name) {
            Ok(stream) => Ok(Self { name: name.to_owned(), stream: BufReader::new(stream) }),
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
        let name = &self.name;
        let mut line = String::new();
        self.stream.get_ref().set_read_timeout(Some(timeout))?;
        let sent = self.stream.get_mut().write_all((serde_json::to_string(request)? + "\n").as_bytes());
        match sent.and_then(|()| self.stream.read_line(&mut line)) {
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

    /// Waits up to `timeout` for the supervisor to end, and returns whether it did.
    pub fn has_ended(&mut self, timeout: Duration) -> bool {
        let read =
            self.stream.get_ref().set_read_timeout(Some(timeout)).and_then(|()| self.stream.read(&mut [0]));
        !read.is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
    }
}
