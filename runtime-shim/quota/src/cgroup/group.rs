//! Creates and removes the cgroups of a run.
//!
//! The process that made a cgroup holds a lock on its directory, so one without a lock was left by a run that
//! was killed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

const PREFIX: &str = "aee-sandbox-";

/// A cgroup that we made. Dropping this value removes it.
pub struct OwnedCgroup {
    pub path: PathBuf,
    directory: File,
}

/// Returns a cgroup name that no other run has.
pub fn fresh_name() -> String {
    let nanoseconds = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    format!("{PREFIX}{}-{nanoseconds:08x}", std::process::id())
}

/// Writes a cgroup's file, and never creates it: a missing file means that the kernel lacks the setting.
pub fn write(file: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(value.as_bytes())
}

impl OwnedCgroup {
    pub fn create(parent: &Path) -> io::Result<Self> {
        // Another run may sweep the directory away before it is locked.
        let attempt = || {
            let path = parent.join(fresh_name());
            // Other users cannot open it, so cannot take the lock.
            std::fs::DirBuilder::new().mode(0o711).create(&path)?;
            let group = Self { directory: File::open(&path)?, path };
            group.directory.lock()?;
            group.path.join("cgroup.procs").metadata().map(|_| group)
        };
        attempt().or_else(|_| attempt()).or_else(|_| attempt())
    }
}

impl AsFd for OwnedCgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for OwnedCgroup {
    fn drop(&mut self) {
        // A process that has been reaped can count as a member for a moment longer.
        for _ in 0..1000 {
            match rustix::fs::rmdir(&self.path) {
                Err(Errno::BUSY) => std::thread::sleep(Duration::from_millis(1)),
                _ => break,
            }
        }
    }
}

/// Removes the cgroups that killed runs left in `parent`, and with them their eBPF programs. The kernel
/// refuses to remove one that still has a process.
pub fn sweep(parent: &Path) {
    for path in named(parent, PREFIX) {
        if let Ok(directory) = File::open(&path)
            && directory.try_lock().is_ok()
        {
            let _ = std::fs::remove_dir(path);
        }
    }
}

/// Sweeps until `spared` is the only cgroup left of the run with this process ID, whose last processes may
/// still be ending. Gives up after about ten seconds.
pub fn sweep_after(run: u32, parent: &Path, spared: &Path) {
    for _ in 0..1000 {
        sweep(parent);
        if named(parent, &format!("{PREFIX}{run}-")).all(|path| path == spared) {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn named(parent: &Path, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .filter(move |entry| entry.file_name().to_str().is_some_and(|name| name.starts_with(prefix)))
        .map(|entry| entry.path())
}
