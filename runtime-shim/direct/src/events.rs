//! Reads what the eBPF programs report through their ring buffer.
//!
//! The programs count the events for which the buffer had no room, and that count arrives as [`Event::Lost`].

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use aee_plan::Protocol;
use aya::maps::{Array, MapData, RingBuf};

use crate::layout::{self, CLOSED, LOST};

/// Something that the programs allowed or refused.
#[derive(Debug)]
pub enum Event {
    /// A connection or datagram from the sandbox.
    Outward { protocol: Protocol, target: SocketAddr, allowed: bool },
    /// A TCP connection to one of the sandbox's servers.
    Inward { peer: SocketAddr, port: u16, allowed: bool },
    /// An IP socket of this protocol number, which is neither TCP nor UDP, was refused.
    Socket(u16),
    /// A packet that carried its own route, with this first hop, was dropped.
    Routed(Protocol, SocketAddr),
    /// A UDP socket was talking to too many names at once.
    Crowded(SocketAddr),
    /// The ring buffer was full, so this many requests were refused unreported.
    Lost(u64),
}

/// The reader of the ring buffer. Its descriptor is readable when an event waits.
pub struct Events {
    ring: RingBuf<MapData>,
    counters: Array<MapData, u64>,
    lost: u64,
}

impl Events {
    pub(crate) fn new(ring: RingBuf<MapData>, counters: Array<MapData, u64>) -> Self {
        Self { ring, counters, lost: 0 }
    }

    /// Makes the programs refuse whatever they would report as allowed. Call it when the log cannot be
    /// written.
    pub fn close(&mut self) {
        let _ = self.counters.set(CLOSED, 1, 0);
    }
}

impl Iterator for Events {
    type Item = Event;

    /// Returns `None` when no event is waiting. There may be more later.
    fn next(&mut self) -> Option<Event> {
        let Some(item) = self.ring.next() else {
            let lost = self.counters.get(&LOST, 0).ok().filter(|lost| *lost > self.lost)?;
            return Some(Event::Lost(lost - std::mem::replace(&mut self.lost, lost)));
        };
        let (peer, port, kind) = layout::read_contact(item.first_chunk()?);
        let (peer, number) = layout::read_endpoint(&peer);
        let protocol =
            if number == layout::protocol_number(Protocol::Tcp) { Protocol::Tcp } else { Protocol::Udp };
        Some(match kind {
            layout::ALLOWED | layout::DENIED => {
                Event::Outward { protocol, target: peer, allowed: kind == layout::ALLOWED }
            }
            layout::DENIED_INBOUND | layout::ALLOWED_INBOUND => {
                Event::Inward { peer, port, allowed: kind == layout::ALLOWED_INBOUND }
            }
            layout::DENIED_SOCKET => Event::Socket(number),
            layout::DENIED_ROUTE => Event::Routed(protocol, peer),
            _ => Event::Crowded(peer),
        })
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
