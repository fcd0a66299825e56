//! The connection of one command's client. Nothing here waits for the client but `wait_while`, so its command
//! is attended to whatever it does.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use aee_control::{ClientEvent, CommandEvent, ControlCall, MAX_LINE_BYTES, Reply, send_with_descriptors};
use aee_output::SafeJson;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

const READ_BYTES: usize = 64 << 10;
/// The command's output is not read while this much waits to be sent.
const MAX_UNSENT_BYTES: usize = 256 << 10;

/// Why a line from the client is no event.
#[derive(Debug, thiserror::Error)]
pub enum BadEvent {
    #[error("the client sent a line that is no event: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the client sent a line of {} MiB or more", MAX_LINE_BYTES >> 20)]
    TooLong,
}

pub struct Client {
    socket: Arc<UnixStream>,
    /// The client takes the streams' descriptors, so no data passes as events.
    pub takes_descriptors: bool,
    received: Vec<u8>,
    /// How much of `received` is known to have no line's end in it.
    searched: usize,
    unsent: Vec<u8>,
    /// The client has shut down its half of the connection.
    has_finished_sending: bool,
    pub is_gone: bool,
}

impl Client {
    pub fn new(call: &ControlCall, takes_descriptors: bool) -> Self {
        Self {
            socket: Arc::clone(&call.caller),
            takes_descriptors,
            received: call.read_ahead.clone(),
            searched: 0,
            unsent: Vec::new(),
            has_finished_sending: false,
            is_gone: false,
        }
    }

    pub fn refuse(self, why: impl std::fmt::Display) {
        let _ = self.write_reply(&Reply::failed(why));
    }

    /// Says that the command has started, and hands over its streams if there are any to hand over.
    pub fn accept(&mut self, streams: Option<[BorrowedFd<'_>; 3]>) {
        let reply = Reply { ok: true, ..Reply::default() };
        let sent = match streams {
            Some(streams) => send_with_descriptors(&self.socket, &reply, streams),
            None => self.write_reply(&reply),
        };
        self.is_gone = sent.is_err();
    }

    fn write_reply(&self, reply: &Reply) -> io::Result<()> {
        (&*self.socket).write_all((SafeJson::line(reply) + "\n").as_bytes())
    }

    /// Returns what to wait for. A hang-up is always reported.
    pub fn interest(&self, wants_events: bool) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, wants_events && !self.has_finished_sending);
        flags.set(PollFlags::OUT, !self.unsent.is_empty());
        (!self.is_gone).then(|| PollFd::new(&*self.socket, flags))
    }

    /// Receives and sends what `poll` has found possible.
    pub fn pump(&mut self, ready: PollFlags) {
        self.is_gone |= ready.intersects(PollFlags::HUP | PollFlags::ERR);
        if ready.contains(PollFlags::IN) {
            self.received.reserve(READ_BYTES);
            let read = recv(&*self.socket, spare_capacity(&mut self.received), RecvFlags::DONTWAIT);
            self.has_finished_sending = matches!(read, Ok((0, _)));
        }
        if ready.contains(PollFlags::OUT) {
            self.flush();
        }
    }

    pub fn send(&mut self, event: &CommandEvent) {
        self.unsent.extend((SafeJson::line(event) + "\n").as_bytes());
        self.flush();
    }

    fn flush(&mut self) {
        match send(&*self.socket, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(length) => drop(self.unsent.drain(..length)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => self.is_gone = true,
        }
    }

    pub fn has_room(&self) -> bool {
        self.unsent.len() < MAX_UNSENT_BYTES
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() && !self.is_gone
    }

    /// Returns whether every event has been taken, and the client will send no more.
    pub fn has_said_all(&self) -> bool {
        self.has_finished_sending && self.received.is_empty()
    }

    /// Returns the next event that has arrived whole.
    pub fn next_event(&mut self) -> Option<Result<ClientEvent, BadEvent>> {
        loop {
            let end = self.received.iter().skip(self.searched).position(|byte| *byte == b'\n');
            let length = end.map_or(self.received.len(), |end| self.searched + end + 1);
            if length >= MAX_LINE_BYTES {
                return Some(Err(BadEvent::TooLong));
            } else if length == 0 || (end.is_none() && !self.has_finished_sending) {
                self.searched = length;
                return None;
            }
            self.searched = 0;
            let line = self.received.drain(..length);
            if !line.as_slice().trim_ascii().is_empty() {
                return Some(serde_json::from_slice(line.as_slice()).map_err(BadEvent::from));
            }
        }
    }

    /// Sends what is left and ignores the client's events, for as long as `goes_on` and the client is there.
    pub fn wait_while(&mut self, goes_on: impl Fn(&Self) -> bool) {
        while goes_on(self)
            && let Some(interest) = self.interest(true)
        {
            let mut polled = [interest];
            let _ = poll(&mut polled, None);
            let [ready] = polled.map(|fd| fd.revents());
            self.pump(ready);
            self.ignore_events();
        }
    }

    /// Throws away what the client has sent, so that it is not kept from reading by a full socket.
    pub fn ignore_events(&mut self) {
        self.received.clear();
        self.searched = 0;
    }
}
