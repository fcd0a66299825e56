//! Queues events for the supervisor, and sends them without waiting.
//!
//! Events go into the socket as soon as it has room, so that they outlast an init that is killed. Only what
//! it has no room for stays here, up to a bound past which events are counted.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, UNIX_EPOCH};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, send};

use super::events::{ActivityEvent, TimedEvent};

const MAX_QUEUED_BYTES: usize = 8 << 20;
/// An empty queue keeps this much memory.
const KEPT_BYTES: usize = 4 << 10;
/// A full socket is tried again after this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// At the end, init gives up on a supervisor that has taken nothing for this long.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Outbox {
    supervisor: UnixStream,
    queued: VecDeque<u8>,
    /// The number of events that were left out, and that the supervisor has not been told of.
    omitted: u64,
}

impl Outbox {
    pub fn new(supervisor: UnixStream) -> Self {
        Self { supervisor, queued: VecDeque::new(), omitted: 0 }
    }

    /// Queues the event if there is room, and otherwise counts it. Returns whether it was queued.
    pub fn offer(&mut self, event: ActivityEvent) -> bool {
        let has_room = self.queued.len() < MAX_QUEUED_BYTES;
        if has_room {
            self.push(event);
        } else {
            self.omit();
        }
        has_room
    }

    pub fn omit(&mut self) {
        self.omitted += 1;
    }

    /// Queues an event of which there can be only a bounded number, whether or not there is room.
    pub fn push(&mut self, event: ActivityEvent) {
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let omitted = Some(std::mem::take(&mut self.omitted)).filter(|count| *count > 0);
        for event in omitted.map(ActivityEvent::Omitted).into_iter().chain([event]) {
            if let Ok(line) = serde_json::to_vec(&TimedEvent { time, event }) {
                self.queued.extend(&line);
                self.queued.push_back(b'\n');
            }
        }
    }

    pub fn flush(&mut self) {
        self.send_queued(SendFlags::DONTWAIT);
    }

    pub fn next_flush(&self) -> Option<Duration> {
        (!self.queued.is_empty()).then_some(RETRY_INTERVAL)
    }

    pub fn finish(&mut self) {
        self.push(ActivityEvent::Finished);
        let can_wait = self.supervisor.set_write_timeout(Some(PATIENCE)).is_ok();
        self.send_queued(if can_wait { SendFlags::empty() } else { SendFlags::DONTWAIT });
        let _ = self.supervisor.shutdown(Shutdown::Write);
    }

    fn send_queued(&mut self, flags: SendFlags) {
        while !self.queued.is_empty() {
            let (front, _) = self.queued.as_slices();
            match retry_on_intr(|| send(&self.supervisor, front, flags | SendFlags::NOSIGNAL)) {
                Ok(sent) => drop(self.queued.drain(..sent)),
                Err(Errno::PIPE | Errno::CONNRESET) => self.queued.clear(),
                Err(_) => return,
            }
        }
        self.queued.shrink_to(KEPT_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::super::events::{EntryType, FileChange};
    use super::*;

    #[test]
    fn what_a_stalled_supervisor_has_no_room_for_is_counted() {
        const OFFERED: u64 = 3000;
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut outbox = Outbox::new(ours);
        for _ in 0..OFFERED {
            let (change, kind) = (FileChange::Created, EntryType::File);
            outbox.offer(ActivityEvent::File { actor: None, change, path: "a".repeat(4000), kind });
            outbox.flush();
        }
        assert!(outbox.queued.len() < MAX_QUEUED_BYTES + 5000 && outbox.next_flush().is_some());

        let sender = std::thread::spawn(move || outbox.finish());
        let (mut received, mut omitted, mut is_finished) = (0, 0, false);
        for line in BufReader::new(theirs).lines() {
            match serde_json::from_str::<TimedEvent>(&line.unwrap()).unwrap().event {
                ActivityEvent::Omitted(count) => omitted += count,
                ActivityEvent::Finished => is_finished = true,
                _ => received += 1,
            }
        }
        sender.join().unwrap();
        assert!(is_finished && omitted > 0);
        assert_eq!(received + omitted, OFFERED);
    }
}
