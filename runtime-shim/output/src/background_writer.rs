//! Writes to streams whose reader may stop reading, such as a full pipe or a terminal after Ctrl-S.
//!
//! The shim waits for such a reader as any program would, until it has been told to end. From then on it
//! waits only briefly. A blocking write cannot be called off, so a thread of its own makes it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::Signal;

/// The signals that ask the shim to end.
pub const ENDING_SIGNALS: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

/// A reader has this long left once the shim has been told to end.
const LAST_WAIT: Duration = Duration::from_secs(1);
/// How often a wait checks whether the shim has been told to end.
const CHECK_EVERY: Duration = Duration::from_millis(50);
const MAX_QUEUED_WRITES: usize = 1024;

static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Records that a signal, an order or a limit wants the shim gone.
pub fn stop_waiting_for_readers() {
    IS_ENDING.store(true, Ordering::Relaxed);
}

/// Repeats `is_done`, which may block for the time that it is given. Returns false if the reader was given up
/// on.
pub fn wait_for_reader(mut is_done: impl FnMut(Duration) -> bool) -> bool {
    let mut deadline = None;
    while !is_done(CHECK_EVERY) {
        match deadline {
            Some(deadline) if Instant::now() >= deadline => return false,
            None if IS_ENDING.load(Ordering::Relaxed) || aee_sys::is_pending(&ENDING_SIGNALS) => {
                deadline = Some(Instant::now() + LAST_WAIT);
            }
            _ => {}
        }
    }
    true
}

/// Waits until every sender of `channel` is gone, which is how a writing thread shows that it has finished.
pub fn wait_for_writer(channel: &Receiver<()>) -> bool {
    wait_for_reader(|time| channel.recv_timeout(time) == Err(RecvTimeoutError::Disconnected))
}

/// Writes all of `bytes`, and waits even on a stream that another program has made non-blocking.
pub fn write_all(stream: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(stream, bytes)) {
            Ok(length) => bytes = bytes.get(length..).unwrap_or_default(),
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::from_borrowed_fd(stream, PollFlags::OUT)], None),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// A stream with a thread that writes to it.
pub struct BackgroundWriter {
    queue: SyncSender<Vec<u8>>,
    results: Receiver<io::Result<()>>,
    /// How many queued writes have no result yet.
    pending_writes: usize,
    thread: JoinHandle<()>,
}

impl BackgroundWriter {
    pub fn start(stream: OwnedFd) -> io::Result<Self> {
        let (queue, queued) = mpsc::sync_channel::<Vec<u8>>(MAX_QUEUED_WRITES);
        let (answer, results) = mpsc::channel();
        let write = move || {
            for bytes in queued {
                let _ = answer.send(write_all(stream.as_fd(), &bytes));
            }
        };
        let thread = std::thread::Builder::new().name("outlet".into()).spawn(write)?;
        Ok(Self { queue, results, pending_writes: 0, thread })
    }

    /// Returns whether an earlier write still waits for the reader.
    pub fn is_backed_up(&mut self) -> bool {
        self.wait_for_writes(Duration::ZERO).is_none()
    }

    /// Queues a write without blocking. The bytes are dropped if the queue is full.
    pub fn send(&mut self, bytes: Vec<u8>) {
        self.pending_writes += usize::from(self.queue.try_send(bytes).is_ok());
    }

    /// Waits for the queued writes. Returns the result of the last, or `None` if one took longer than `time`.
    pub fn wait_for_writes(&mut self, time: Duration) -> Option<io::Result<()>> {
        let mut last = Ok(());
        while self.pending_writes > 0 {
            last = self.results.recv_timeout(time).ok()?;
            self.pending_writes -= 1;
        }
        Some(last)
    }

    /// Waits until all is written, and returns the result of the last write.
    pub fn drain(&mut self) -> io::Result<()> {
        let mut result = None;
        wait_for_reader(|time| {
            result = self.wait_for_writes(time);
            result.is_some()
        });
        result.unwrap_or_else(|| Err(unread_error()))
    }

    /// Drains the queue, and ends the thread unless it is stuck.
    pub fn close(mut self) {
        if self.drain().is_ok() {
            drop(self.queue);
            let _ = self.thread.join();
        }
    }
}

/// Returns the error for a write whose reader was given up on. It has no errno.
pub fn unread_error() -> io::Error {
    io::Error::other("nothing reads it")
}
