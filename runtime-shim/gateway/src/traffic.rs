//! Counts the bytes that pass each way, and reports those of a plain connection when it closes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::dial::DialTarget;
use crate::event::{Event, Traffic};
use crate::{Recording, Supervisor};

/// The bytes that have gone one way. They are counted before they are written, so a write that is cut off
/// counts in full.
#[derive(Default)]
pub struct ByteCount(AtomicU64);

impl ByteCount {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The bytes of one connection or request, as the sandbox sees their direction.
#[derive(Default)]
pub struct TrafficCounter {
    pub sent: ByteCount,
    pub received: ByteCount,
}

impl TrafficCounter {
    pub fn total(&self) -> Traffic {
        Traffic { bytes_out: self.sent.get(), bytes_in: self.received.get() }
    }
}

/// The other end of a connection that is relayed as it is.
pub enum FarEnd {
    Dialled(Arc<DialTarget>),
    /// A caller on the host, who has reached the sandbox's server on `port`.
    Caller {
        port: u16,
        peer: SocketAddr,
    },
}

/// Reports a connection's bytes when it is dropped, so however the connection ends.
pub struct ConnectionReport {
    pub traffic: TrafficCounter,
    far_end: FarEnd,
    supervisor: Arc<dyn Supervisor>,
}

impl ConnectionReport {
    pub fn new(far_end: FarEnd, supervisor: &Arc<dyn Supervisor>) -> Self {
        Self { traffic: TrafficCounter::default(), far_end, supervisor: Arc::clone(supervisor) }
    }
}

impl Drop for ConnectionReport {
    fn drop(&mut self) {
        if self.supervisor.recording() == Recording::Off {
            return;
        }
        let traffic = self.traffic.total();
        self.supervisor.record(&match self.far_end {
            FarEnd::Dialled(ref target) => Event::Closed(target.dial(), traffic),
            FarEnd::Caller { port, peer } => Event::InboundClosed { port, peer, traffic },
        });
    }
}
