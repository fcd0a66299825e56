//! Carries word of each model turn from the gateway to the main loop, and holds the turn's request back
//! until the main loop has dealt with it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::event::{EventfdFlags, eventfd};

/// A turn that waits. It goes on when this is dropped.
pub type WaitingTurn = Sender<()>;

/// The gateway's end.
#[derive(Clone)]
pub struct TurnAnnouncer {
    turns: Sender<WaitingTurn>,
    wakeup: Arc<OwnedFd>,
}

/// The main loop's end. Its descriptor is readable when a turn waits, and none waits once it is dropped.
pub struct Turns {
    turns: Receiver<WaitingTurn>,
    wakeup: Arc<OwnedFd>,
}

impl Turns {
    pub fn new() -> io::Result<(Self, TurnAnnouncer)> {
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, turns) = channel();
        Ok((Self { turns, wakeup: Arc::clone(&wakeup) }, TurnAnnouncer { turns: sender, wakeup }))
    }

    pub fn take(&self) -> Vec<WaitingTurn> {
        let _ = rustix::io::read(&self.wakeup, &mut [0; size_of::<u64>()]);
        self.turns.try_iter().collect()
    }
}

impl AsFd for Turns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

impl TurnAnnouncer {
    /// Returns when the turn may go on.
    pub fn announce(&self) {
        let (waiting, released) = channel();
        if self.turns.send(waiting).is_ok() && rustix::io::write(&self.wakeup, &1u64.to_ne_bytes()).is_ok() {
            let _ = released.recv();
        }
    }
}
