//! Reads and writes the memory of one of the sandbox's threads.

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

use crate::caller::procfs_root;
use crate::errno;

/// A container's filter may refuse the calls that reach another process's memory directly.
static MUST_OPEN_MEMORY: AtomicBool = AtomicBool::new(false);

pub struct Memory {
    thread: u32,
    file: OnceCell<Result<File, Errno>>,
}

impl Memory {
    pub fn new(thread: u32) -> Self {
        Self { thread, file: OnceCell::new() }
    }

    /// It stays with this memory, even if the thread ends and its ID goes to another.
    pub fn file(&self) -> Result<&File, Errno> {
        let open = |mode: OFlags| {
            openat(procfs_root()?, format!("{}/mem", self.thread), mode | OFlags::CLOEXEC, Mode::empty())
        };
        // In namespaces init only reads, and has no right to more.
        let file =
            self.file.get_or_init(|| open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY)).map(File::from));
        file.as_ref().map_err(|errno| *errno)
    }

    fn transfer(&self, direct: impl FnOnce() -> std::io::Result<usize>) -> Option<Result<usize, Errno>> {
        if MUST_OPEN_MEMORY.load(Ordering::Relaxed) {
            return None;
        }
        match direct().map_err(errno) {
            Err(Errno::PERM | Errno::NOSYS) => {
                MUST_OPEN_MEMORY.fetch_or(self.file().is_ok(), Ordering::Relaxed);
                None
            }
            done => Some(done.map_err(|_| Errno::FAULT)),
        }
    }

    /// As much as is mapped.
    pub fn read_some(&self, address: u64, buffer: &mut [u8]) -> Result<usize, Errno> {
        match self.transfer(|| aee_sys::read_memory(self.thread, address, buffer)) {
            Some(read) => read,
            None => self.file()?.read_at(buffer, address).map_err(|_| Errno::FAULT),
        }
    }

    /// For init alone. The ID may have gone to another thread, but Landlock keeps init within the sandbox.
    pub fn write_from_init(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        match self.transfer(|| aee_sys::write_memory(self.thread, address, bytes)) {
            Some(written) => (written? == bytes.len()).then_some(()).ok_or(Errno::FAULT),
            None => self.file()?.write_all_at(bytes, address).map_err(|_| Errno::FAULT),
        }
    }
}
