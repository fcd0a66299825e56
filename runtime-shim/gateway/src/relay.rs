//! Accepts TCP connections and copies their bytes, with no timeout of its own.
//!
//! An end of data is passed on as an end, and a failure as a reset, so that a
//! stream that was cut off never looks complete.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::TaskContext;
use crate::in_force::Lease;
use crate::pipe::SplicedChunk;
use crate::traffic::ConnectionReport;

const FIRST_BUFFER_BYTES: usize = 4 << 10;
/// A stream that has needed a buffer this large goes on through pipes, while any are free.
const LARGEST_BUFFER_BYTES: usize = 64 << 10;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A listener with a bound on the connections that are served at once.
pub struct Acceptor {
    listener: TcpListener,
    limit: Arc<Semaphore>,
}

impl Acceptor {
    pub fn new(listener: std::net::TcpListener, limit: Arc<Semaphore>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener: TcpListener::from_std(listener)?, limit })
    }

    /// Accepts a connection. Returns `None` once the sandbox is gone and no connection is left waiting.
    pub async fn next(&self, context: &TaskContext) -> Option<(TcpStream, SocketAddr, OwnedSemaphorePermit)> {
        let permit = Arc::clone(&self.limit).acquire_owned().await.ok()?;
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                () = context.closed() => {
                    // Ask the kernel itself: the runtime may not have heard of the last arrivals.
                    let flags = rustix::net::SocketFlags::CLOEXEC | rustix::net::SocketFlags::NONBLOCK;
                    let (waiting, peer) = rustix::net::acceptfrom_with(&self.listener, flags).ok()?;
                    return Some((TcpStream::from_std(waiting.into()).ok()?, peer?.try_into().ok()?, permit));
                }
            };
            match accepted {
                Ok((stream, peer)) => return Some((stream, peer, permit)),
                // The gateway is most likely out of descriptors.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }
}

/// Makes the stream end with a reset when it is dropped.
pub fn reset(stream: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

/// Copies bytes in both directions, until both have ended or the lease has.
///
/// `read_opening` reads the sandbox's first bytes and returns them if they may pass; the other direction does
/// not wait for it. `context` is given up when the sandbox has no more to send. `may_send` is asked about the
/// size of each chunk on its way out.
pub async fn relay(
    mut inside: TcpStream,
    mut outside: TcpStream,
    context: TaskContext,
    lease: &Lease,
    report: ConnectionReport,
    read_opening: impl AsyncFnOnce(&mut ReadHalf<'_>) -> io::Result<Vec<u8>>,
    may_send: impl Fn(usize) -> bool,
) {
    let _ = inside.set_nodelay(true).and(outside.set_nodelay(true));
    let broken = AtomicBool::new(false);
    let (mut from_inside, to_inside) = inside.split();
    let (from_outside, to_outside) = outside.split();
    let count_sent = |bytes| {
        let may_pass = may_send(bytes);
        report.traffic.sent.add(if may_pass { bytes } else { 0 });
        may_pass
    };
    let count_received = |bytes| {
        report.traffic.received.add(bytes);
        true
    };
    let outward = async {
        let _context = context;
        let first = read_opening(&mut from_inside).await?;
        copy(first, from_inside, to_outside, &broken, count_sent).await
    };
    let both = async {
        tokio::try_join!(outward, copy(Vec::new(), from_outside, to_inside, &broken, count_received))
    };
    let is_whole = tokio::select! {
        biased;
        () = lease.ended() => false,
        copied = both => copied.is_ok(),
    };
    if !is_whole {
        reset(&inside);
        reset(&outside);
    }
}

async fn copy(
    mut buffer: Vec<u8>,
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    broken: &AtomicBool,
    may_send: impl Fn(usize) -> bool,
) -> io::Result<()> {
    buffer.reserve(FIRST_BUFFER_BYTES);
    let mut chunk = None::<SplicedChunk>;
    loop {
        if !may_send(chunk.as_ref().map_or(buffer.len(), |chunk| chunk.size)) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let sent = match chunk.take() {
            Some(chunk) => chunk.splice_to(to.as_ref()).await,
            None => to.write_all(&buffer).await,
        };
        // A failed write takes the socket's error, so the other direction would see a clean end.
        if sent.is_err() {
            broken.store(true, Ordering::Relaxed);
            return Ok(());
        }
        let grow = buffer.len() == buffer.capacity() && buffer.capacity() < LARGEST_BUFFER_BYTES;
        buffer.clear();
        buffer.reserve(if grow { 4 * buffer.capacity() } else { 0 });
        let size = match buffer.capacity() {
            ..LARGEST_BUFFER_BYTES => from.read_buf(&mut buffer).await?,
            _ => receive_bulk(from.as_ref(), &mut chunk, &mut buffer).await?,
        };
        match size {
            0 if broken.load(Ordering::Relaxed) => return Err(io::ErrorKind::ConnectionReset.into()),
            0 => return to.shutdown().await,
            _ => {}
        }
    }
}

/// Receives into `chunk` if a pipe is free, and otherwise into `buffer`. Returns the number of bytes.
async fn receive_bulk(
    from: &TcpStream,
    chunk: &mut Option<SplicedChunk>,
    buffer: &mut Vec<u8>,
) -> io::Result<usize> {
    loop {
        tokio::task::coop::consume_budget().await;
        from.readable().await?;
        *chunk = SplicedChunk::splice_from(from)?;
        match chunk.as_ref().map_or_else(|| from.try_read_buf(buffer), |chunk| Ok(chunk.size)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            size => return size,
        }
    }
}
