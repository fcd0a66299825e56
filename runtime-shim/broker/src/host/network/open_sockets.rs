//! Keeps facts about sockets that the broker no longer holds, for as long as the sandbox has each open.
//!
//! A copy would keep a socket from closing. An epoll set does not, and /proc lists what is still in it.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use crate::errno;

/// A sweep is due when the count has doubled since the last, and grown by more than this.
const SWEEP_SLACK: usize = 256;

/// A `T` for each socket that is still open.
pub struct OpenSockets<T> {
    /// The epoll set, in which each socket has its inode as its data.
    open: OwnedFd,
    /// The facts, by the socket's inode.
    pub entries: HashMap<u64, T>,
    after_last_sweep: usize,
}

impl<T> OpenSockets<T> {
    pub fn new() -> Result<Self, Errno> {
        Ok(Self { open: epoll::create(CreateFlags::CLOEXEC)?, entries: HashMap::new(), after_last_sweep: 0 })
    }

    pub fn add(&mut self, socket: impl AsFd, inode: u64, facts: T) -> Result<(), Errno> {
        if self.entries.len() > 2 * self.after_last_sweep + SWEEP_SLACK {
            self.drop_closed()?;
        }
        if !self.entries.contains_key(&inode) {
            epoll::add(&self.open, socket, EventData::new_u64(inode), EventFlags::ONESHOT)?;
        }
        self.entries.insert(inode, facts);
        Ok(())
    }

    pub fn drop_closed(&mut self) -> Result<(), Errno> {
        let list =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.open.as_raw_fd())).map_err(errno)?;
        let data =
            |line: &str| u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok();
        let open: HashSet<_> = list.lines().filter_map(data).collect();
        self.entries.retain(|inode, _| open.contains(inode));
        self.after_last_sweep = self.entries.len();
        Ok(())
    }

    /// Forgets the sockets that were shut down, though they are still open.
    pub fn drop_hung_up(&mut self) -> Result<(), Errno> {
        let mut events = Vec::<Event>::with_capacity(self.entries.len() + 1);
        epoll::wait(&self.open, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default()))?;
        for event in &events {
            self.entries.remove(&{ event.data }.u64());
        }
        Ok(())
    }
}
