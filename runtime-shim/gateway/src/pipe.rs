//! Moves bytes between two sockets inside the kernel, with `splice` through a pipe.
//!
//! Pipe buffers count against a limit that all of the user's programs share. So there are few pipes, each is
//! lent for one chunk, and each is closed soon.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::Duration;

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::lock;

const MAX_PIPES: usize = 4;
const PIPE_BYTES: usize = 256 << 10;
const PIPE_LIFETIME: Duration = Duration::from_secs(1);

static PIPE_PERMITS: Semaphore = Semaphore::const_new(MAX_PIPES);
/// Only a pipe that is empty comes back here.
static IDLE_PIPES: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
    expires: Instant,
}

/// Bytes that have been spliced from one socket into a pipe, and wait there for the other socket.
pub struct SplicedChunk {
    pipe: Pipe,
    pub size: usize,
    _permit: SemaphorePermit<'static>,
}

impl SplicedChunk {
    /// Takes the bytes that have arrived. With `None`, a plain read must tell why there are none: the end of
    /// the stream, urgent data and no data at all look alike to `splice`.
    pub fn splice_from(from: &TcpStream) -> io::Result<Option<Self>> {
        let lend = |permit| Some((permit, lock(&IDLE_PIPES).pop().or_else(Pipe::open)?));
        let Some((_permit, pipe)) = PIPE_PERMITS.try_acquire().ok().and_then(lend) else { return Ok(None) };
        match splice(from, None, &pipe.input, None, PIPE_BYTES, SpliceFlags::NONBLOCK) {
            // The last three errors are from a seccomp filter or a kernel that does not offer the call.
            Ok(0) | Err(Errno::AGAIN | Errno::INVAL | Errno::NOSYS | Errno::PERM) => {
                pipe.put_back();
                Ok(None)
            }
            taken => Ok(Some(Self { pipe, size: taken?, _permit })),
        }
    }

    pub async fn splice_to(mut self, to: &TcpStream) -> io::Result<()> {
        while self.size > 0 {
            let send = || Ok(splice(&self.pipe.output, None, to, None, self.size, SpliceFlags::NONBLOCK)?);
            match to.async_io(Interest::WRITABLE, send).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                sent => self.size -= sent,
            }
        }
        self.pipe.put_back();
        Ok(())
    }
}

impl Pipe {
    fn open() -> Option<Self> {
        let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        fcntl_setpipe_size(&input, PIPE_BYTES).ok()?;
        let expires = Instant::now() + PIPE_LIFETIME;
        tokio::spawn(async move {
            sleep_until(expires).await;
            lock(&IDLE_PIPES).retain(|pipe| pipe.expires > expires);
        });
        Some(Self { output, input, expires })
    }

    fn put_back(self) {
        let mut idle = lock(&IDLE_PIPES);
        if Instant::now() < self.expires {
            idle.push(self);
        }
    }
}
