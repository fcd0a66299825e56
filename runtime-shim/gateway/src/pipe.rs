//! Moves bytes between two sockets inside the kernel.
//!
//! Pipes count against a limit that all of the user's programs share, so there are few, each lent for one piece and soon closed.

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
const LIFE: Duration = Duration::from_secs(1);

static UNLENT: Semaphore = Semaphore::const_new(MAX_PIPES);
/// Only a pipe that is empty comes back here.
static EMPTY: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
    until: Instant,
}

pub struct Piece {
    pipe: Pipe,
    pub size: usize,
    _loan: SemaphorePermit<'static>,
}

impl Piece {
    /// What has arrived. With `None`, a plain read must tell why: an end, urgent data and no data at all look alike here.
    pub fn take(from: &TcpStream) -> io::Result<Option<Self>> {
        let lend = |loan| Some((loan, lock(&EMPTY).pop().or_else(Pipe::open)?));
        let Some((_loan, pipe)) = UNLENT.try_acquire().ok().and_then(lend) else { return Ok(None) };
        match splice(from, None, &pipe.input, None, PIPE_BYTES, SpliceFlags::NONBLOCK) {
            // The last three are from a filter or a kernel that does not offer the call.
            Ok(0) | Err(Errno::AGAIN | Errno::INVAL | Errno::NOSYS | Errno::PERM) => {
                pipe.put_back();
                Ok(None)
            }
            taken => Ok(Some(Self { pipe, size: taken?, _loan })),
        }
    }

    pub async fn give(mut self, to: &TcpStream) -> io::Result<()> {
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
        let until = Instant::now() + LIFE;
        tokio::spawn(async move {
            sleep_until(until).await;
            lock(&EMPTY).retain(|pipe| pipe.until > until);
        });
        Some(Self { output, input, until })
    }

    fn put_back(self) {
        lock(&EMPTY).extend((Instant::now() < self.until).then_some(self));
    }
}
