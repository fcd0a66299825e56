//! Carries work from other threads to the main loop, and holds each of them until the main loop has done it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::event::{EventfdFlags, eventfd};

/// What a thread asks for, and where its answer goes. The thread also goes on when that is dropped.
pub type Errand<Task, Answer> = (Task, Sender<Answer>);

/// The end that other threads have.
pub struct ErrandSender<Task, Answer> {
    errands: Sender<Errand<Task, Answer>>,
    wakeup: Arc<OwnedFd>,
}

/// The main loop's end. Its descriptor is readable when a thread waits, and none waits once it is dropped.
pub struct Errands<Task, Answer> {
    errands: Receiver<Errand<Task, Answer>>,
    wakeup: Arc<OwnedFd>,
}

impl<Task, Answer> Errands<Task, Answer> {
    pub fn new() -> io::Result<(Self, ErrandSender<Task, Answer>)> {
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, errands) = channel();
        Ok((Self { errands, wakeup: Arc::clone(&wakeup) }, ErrandSender { errands: sender, wakeup }))
    }

    pub fn take(&self) -> Vec<Errand<Task, Answer>> {
        let _ = rustix::io::read(&self.wakeup, &mut [0; size_of::<u64>()]);
        self.errands.try_iter().collect()
    }
}

impl<Task, Answer> AsFd for Errands<Task, Answer> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

impl<Task, Answer> ErrandSender<Task, Answer> {
    /// Returns when the main loop is done with the task, with its answer if it gave one.
    pub fn send(&self, task: Task) -> Option<Answer> {
        let (answer, answered) = channel();
        self.errands.send((task, answer)).ok()?;
        rustix::io::write(&self.wakeup, &1u64.to_ne_bytes()).ok()?;
        answered.recv().ok()
    }
}
