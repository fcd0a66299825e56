//! Receives requests on the control socket, and queues them for the supervisor's main loop.
//!
//! Each connection has a thread that only reads, so a slow client cannot hold up the sandbox.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use aee_output::SafeJson;
use rustix::event::{EventfdFlags, eventfd};

use crate::listener::Listener;
use crate::protocol::{Reply, Request};

const MAX_REQUEST_BYTES: u64 = 4096;
const MAX_QUEUED: usize = 16;
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Measures how many CPUs the sandbox uses. That takes a while, so it runs on the connection's thread.
pub type CpuSampler = Arc<dyn Fn() -> Option<f64> + Send + Sync>;

/// Why a line from a client is not a request.
#[derive(Debug, thiserror::Error)]
pub enum BadRequest {
    #[error("this is not a request: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("a request is one line of under {MAX_REQUEST_BYTES} bytes")]
    TooLong,
}

/// The main loop's side of the control socket.
pub struct ControlServer<'a> {
    pub listener: &'a Listener,
    queue: CallQueue,
    calls: Receiver<ControlCall>,
}

/// The end of the queue that each connection's thread holds.
#[derive(Clone)]
struct CallQueue {
    calls: SyncSender<ControlCall>,
    /// An eventfd that wakes the main loop when a call has been queued.
    wakeup: Arc<OwnedFd>,
    sampler: Option<CpuSampler>,
}

/// One request, with the connection on which to reply.
pub struct ControlCall {
    pub request: Result<Request, BadRequest>,
    /// For a status request, what the `CpuSampler` measured.
    pub cpus_used: Option<f64>,
    caller: Arc<UnixStream>,
}

impl<'a> ControlServer<'a> {
    pub fn open(listener: &'a Listener, sampler: Option<CpuSampler>) -> io::Result<Self> {
        let (sender, calls) = sync_channel(MAX_QUEUED);
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { listener, queue: CallQueue { calls: sender, wakeup: Arc::new(wakeup), sampler }, calls })
    }

    /// Returns the descriptors to poll for reading.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.listener.as_fd(), self.queue.wakeup.as_fd()]
    }

    /// Accepts a waiting connection, and returns the queued calls. Call it when one of `descriptors` is
    /// readable.
    pub fn calls(&self) -> impl Iterator<Item = ControlCall> {
        if let Some(caller) = self.listener.accept() {
            let queue = self.queue.clone();
            let _ = std::thread::Builder::new()
                .name("control".into())
                .spawn(move || queue.read_requests(Arc::new(caller)));
        }
        let _ = rustix::io::read(&self.queue.wakeup, &mut [0; size_of::<u64>()]);
        self.calls.try_iter().take(2 * MAX_QUEUED)
    }
}

impl CallQueue {
    /// Queues each request of one connection, until it closes or sends a line that is too long.
    fn read_requests(&self, caller: Arc<UnixStream>) -> Option<()> {
        caller.set_write_timeout(Some(REPLY_TIMEOUT)).ok()?;
        let mut reader = BufReader::new(&*caller);
        loop {
            let mut line = Vec::new();
            let length = reader
                .by_ref()
                .take(MAX_REQUEST_BYTES)
                .read_until(b'\n', &mut line)
                .ok()
                .filter(|read| *read > 0)?;
            let is_whole = (length as u64) < MAX_REQUEST_BYTES;
            let request = match is_whole {
                true if line.trim_ascii().is_empty() => continue,
                true => serde_json::from_slice(&line).map_err(BadRequest::from),
                false => Err(BadRequest::TooLong),
            };
            let sampler = self.sampler.as_ref().filter(|_| matches!(request, Ok(Request::Status)));
            let cpus_used = sampler.and_then(|sample| sample());
            self.calls.send(ControlCall { request, cpus_used, caller: Arc::clone(&caller) }).ok()?;
            rustix::io::write(&self.wakeup, &1u64.to_ne_bytes()).ok().filter(|_| is_whole)?;
        }
    }
}

impl ControlCall {
    /// Returns the caller's user and process IDs, as the kernel noted them when it connected.
    pub fn peer(&self) -> Option<(u32, Option<i32>)> {
        let (pid, uid) = aee_sys::peer_of(self.caller.as_fd()).ok()?;
        Some((uid, pid.map(|pid| pid.as_raw_pid())))
    }

    /// Sends the reply, or hangs up on a caller who does not read it in time.
    pub fn reply(&self, reply: &Reply) {
        if (&*self.caller).write_all((SafeJson::line(reply) + "\n").as_bytes()).is_err() {
            let _ = self.caller.shutdown(std::net::Shutdown::Both);
        }
    }
}
