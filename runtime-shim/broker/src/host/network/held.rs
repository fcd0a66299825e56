//! Keeps a copy of sockets until the sandbox has closed its own.
//!
//! No `close` reaches the broker, so it finds the closed ones by sweeping the sandbox's descriptors in
//! procfs.

use std::collections::{HashMap, HashSet};

use aee_quota::ProcessTree;
use rustix::io::Errno;
use rustix::process::Pid;

use crate::procfs::{procfs_field, read_thread_file, socket_at};

/// The most sockets that one `HeldSockets` keeps.
const MAX_HELD: usize = 8192;
/// A sweep is due when the count has doubled since the last, and grown by this much more.
const SWEEP_SLACK: usize = 64;

/// Sockets of one kind that the broker holds for the sandbox.
pub struct HeldSockets<T> {
    /// The sockets by inode, each with the thread and descriptor that it was last seen at.
    sockets: HashMap<u64, (T, (u32, i32))>,
    tree: ProcessTree,
    after_last_sweep: usize,
}

impl<T> HeldSockets<T> {
    pub fn new(init: Pid) -> Self {
        Self { sockets: HashMap::new(), tree: ProcessTree::new(init), after_last_sweep: 0 }
    }

    /// Sweeps if that is due, and fails with `ENOBUFS` if there is still no room. Call it before making a
    /// socket.
    pub fn make_room(&mut self) -> Result<(), Errno> {
        if self.sockets.len() >= MAX_HELD.min(2 * self.after_last_sweep + SWEEP_SLACK) {
            self.sweep();
        }
        if self.sockets.len() < MAX_HELD { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    pub fn add(&mut self, inode: u64, socket: T, seen: (u32, i32)) {
        self.sockets.insert(inode, (socket, seen));
    }

    pub fn get(&mut self, inode: u64) -> Option<&mut T> {
        self.sockets.get_mut(&inode).map(|(socket, _)| socket)
    }

    pub fn remove(&mut self, inode: u64) {
        self.sockets.remove(&inode);
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.sockets.iter().map(|(inode, (socket, _))| (*inode, socket))
    }

    /// Returns the inode of the socket that `rank` puts highest, of those that the sandbox still has open.
    pub fn find_open<R: Ord>(&mut self, rank: impl Fn(&T) -> Option<R>) -> Option<u64> {
        let best = |all: &HashMap<u64, (T, (u32, i32))>| {
            all.iter().filter_map(|(inode, (socket, seen))| Some((rank(socket)?, *inode, *seen))).max()
        };
        let (_, inode, (thread, fd)) = best(&self.sockets)?;
        if socket_at(thread, fd) == Ok(inode) {
            return Some(inode);
        }
        self.sweep();
        best(&self.sockets).map(|(_, inode, _)| inode)
    }

    /// Returns the inode of every socket that the sandbox has, held here or not, with its process and
    /// descriptor.
    pub fn all_open(&mut self) -> Vec<(u64, (u32, i32))> {
        let mut all = Vec::new();
        for process in self.tree.members().unwrap_or_default().into_iter().map(i32::cast_unsigned) {
            let open = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
            for fd in open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
                if let Ok(inode) = socket_at(process, fd) {
                    all.push((inode, (process, fd)));
                }
            }
        }
        all
    }

    /// Drops the sockets that the sandbox has closed.
    pub fn sweep(&mut self) {
        let moved =
            self.sockets.iter().filter(|(inode, (_, (thread, fd)))| socket_at(*thread, *fd) != Ok(**inode));
        let mut lost: HashSet<_> = moved.map(|(inode, _)| *inode).collect();
        let open = if lost.is_empty() { Vec::new() } else { self.all_open() };
        // A socket that is being passed to another process is at no descriptor.
        let is_any_in_flight = open.iter().any(|(_, (process, fd))| {
            read_thread_file(process, &format!("fdinfo/{fd}"))
                .is_ok_and(|facts| procfs_field(&facts, "scm_fds:", 10) > Some(0))
        });
        for (inode, place) in open.into_iter().filter(|(inode, _)| lost.remove(inode)) {
            if let Some((_, seen)) = self.sockets.get_mut(&inode) {
                *seen = place;
            }
        }
        self.sockets.retain(|inode, _| is_any_in_flight || !lost.contains(inode));
        self.after_last_sweep = self.sockets.len();
    }
}
