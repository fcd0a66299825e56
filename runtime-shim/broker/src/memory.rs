//! Reads and writes the memory of one of the sandbox's threads.
//!
//! It uses `process_vm_readv` and `process_vm_writev`, and `/proc/ID/mem` where those are refused.

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

use crate::errno;
use crate::procfs::procfs_root;

/// Is set once a container's filter has refused the calls that reach another process's memory directly.
static MUST_OPEN_MEMORY: AtomicBool = AtomicBool::new(false);

/// The address space of one thread.
pub struct Memory {
    thread: u32,
    file: OnceCell<Result<File, Errno>>,
}

impl Memory {
    pub fn new(thread: u32) -> Self {
        Self { thread, file: OnceCell::new() }
    }

    /// Opens `/proc/ID/mem` once. The file stays with this address space, even if the thread's ID is reused.
    pub fn file(&self) -> Result<&File, Errno> {
        let open = |mode: OFlags| {
            openat(procfs_root()?, format!("{}/mem", self.thread), mode | OFlags::CLOEXEC, Mode::empty())
        };
        // In namespaces init only reads, and has no right to more.
        let file =
            self.file.get_or_init(|| open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY)).map(File::from));
        file.as_ref().map_err(|errno| *errno)
    }

    /// Tries a direct transfer. Returns `None` if `/proc/ID/mem` must be used instead.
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

    /// Reads as much of `buffer` as is mapped, and returns that length.
    pub fn read_some(&self, address: u64, buffer: &mut [u8]) -> Result<usize, Errno> {
        match self.transfer(|| aee_sys::read_memory(self.thread, address, buffer)) {
            Some(read) => read,
            None => self.file()?.read_at(buffer, address).map_err(|_| Errno::FAULT),
        }
    }

    /// Writes without checking that the call still waits, so only init may use it. The ID may have gone to
    /// another thread, but Landlock keeps init within the sandbox.
    pub fn write_from_init(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        match self.transfer(|| aee_sys::write_memory(self.thread, address, bytes)) {
            Some(written) => (written? == bytes.len()).then_some(()).ok_or(Errno::FAULT),
            None => self.file()?.write_all_at(bytes, address).map_err(|_| Errno::FAULT),
        }
    }
}
