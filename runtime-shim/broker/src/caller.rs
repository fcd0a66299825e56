//! The thread whose call is waiting: its arguments, memory, descriptors and paths.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_sys::{Answer, Call, Notifications};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

use crate::{Reply, errno};

pub const CURRENT_DIRECTORY: i32 = -100;
const MAX_PATH_BYTES: usize = 4096;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub struct Caller<'a> {
    pub listener: &'a Arc<Notifications>,
    pub call: Call,
    memory: OnceCell<Result<File, Errno>>,
}

impl<'a> Caller<'a> {
    pub fn new(listener: &'a Arc<Notifications>, call: Call) -> Self {
        Self { listener, call, memory: OnceCell::new() }
    }

    pub fn answer(&self, reply: Reply) {
        if let Some(answer) = reply.unwrap_or_else(|errno| Some(Answer::Fail(errno))) {
            let _ = self.listener.answer(&self.call, answer);
        }
    }

    pub fn word(&self, position: usize) -> u64 {
        self.call.arguments.get(position).copied().unwrap_or(0)
    }

    /// The kernel ignores the upper half of such an argument.
    pub fn int(&self, position: usize) -> i32 {
        self.word(position) as i32
    }

    pub fn entry(&self, name: impl std::fmt::Display) -> String {
        format!("/proc/{}/{name}", self.call.thread)
    }

    /// What was found by the thread's ID is the caller's only if its call is still waiting afterwards.
    fn still_own<T>(&self, found: Result<T, Errno>) -> Result<T, Errno> {
        if self.listener.is_waiting(&self.call) { found } else { Err(Errno::INTR) }
    }

    fn memory(&self) -> Result<&File, Errno> {
        let open = || open(self.entry("mem"), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).map(File::from);
        self.memory.get_or_init(|| self.still_own(open())).as_ref().map_err(|errno| *errno)
    }

    /// Bound `length` first.
    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; length];
        self.memory()?.read_exact_at(&mut bytes, address).map(|()| bytes).map_err(|_| Errno::FAULT)
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N], Errno> {
        let mut words = [[0; 8]; N];
        self.memory()?.read_exact_at(words.as_flattened_mut(), address).map_err(|_| Errno::FAULT)?;
        Ok(words.map(u64::from_ne_bytes))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.memory()?.write_all_at(bytes, address).map_err(|_| Errno::FAULT)
    }

    /// Fills a buffer whose size is at `size`, and leaves the whole length there.
    pub fn write_sized(&self, address: u64, size: u64, bytes: &[u8]) -> Result<(), Errno> {
        let room = self.read(size, 4)?.first_chunk().copied().map_or(0, u32::from_ne_bytes) as usize;
        self.write(address, bytes.get(..room).unwrap_or(bytes))?;
        self.write(size, &(bytes.len() as u32).to_ne_bytes())
    }

    pub fn text(&self, address: u64) -> Result<PathBuf, Errno> {
        let mut bytes = [0; MAX_PATH_BYTES];
        let length = self.memory()?.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        let text = bytes.get(..length).and_then(|read| std::ffi::CStr::from_bytes_until_nul(read).ok());
        text.map(|text| OsStr::from_bytes(text.to_bytes()).into()).ok_or(Errno::NAMETOOLONG)
    }

    /// A handle on the file behind a descriptor, which neither reads nor writes it.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let entry =
            if fd == CURRENT_DIRECTORY { self.entry("cwd") } else { self.entry(format_args!("fd/{fd}")) };
        let closed = |errno| if errno == Errno::NOENT { Errno::BADF } else { errno };
        self.still_own(open(entry, HANDLE, Mode::empty()).map_err(closed))
    }

    /// The inode of the socket that the first argument names.
    pub fn socket(&self) -> Result<u64, Errno> {
        self.still_own(socket_at(self.call.thread, self.int(0)))
    }

    /// A handle on the file that the caller would find at `path`.
    pub fn find(&self, directory: i32, path: &Path, follow: bool) -> Result<OwnedFd, Errno> {
        // Opened by us, these would lead to our own descriptors.
        let own = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"]
            .iter()
            .find_map(|top| path.strip_prefix(top).ok());
        let own = own.and_then(|rest| {
            let mut names = rest.iter();
            Some((names.next()?.to_str()?.parse().ok()?, names.as_path()))
        });
        let (directory, path) = match own {
            Some((fd, rest)) if rest.as_os_str().is_empty() && follow => return self.descriptor(fd),
            found => found.unwrap_or((directory, path)),
        };
        let start = path.is_relative().then(|| self.descriptor(directory)).transpose()?;
        let flags = if follow { HANDLE } else { HANDLE | OFlags::NOFOLLOW };
        let start = start.as_ref().map_or(rustix::fs::CWD, AsFd::as_fd);
        openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
    }

    /// Returns the caller's new descriptor, which is `at` or its lowest free one.
    pub fn give(&self, file: impl AsFd, at: Option<i32>, close_on_exec: bool) -> Result<i32, Errno> {
        let given = self.listener.give(&self.call, file.as_fd(), at.map(i32::cast_unsigned), close_on_exec);
        given.map(u32::cast_signed).map_err(errno)
    }

    /// Whether a call of the kernel's own would be interrupted by now.
    pub fn has_signal(&self) -> bool {
        let status = std::fs::read(self.entry("status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let set = |name| {
            status
                .lines()
                .find_map(|line| u64::from_str_radix(line.strip_prefix(name)?.trim(), 16).ok())
                .unwrap_or(0)
        };
        (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
    }
}

pub fn socket_at(thread: u32, fd: impl std::fmt::Display) -> Result<u64, Errno> {
    match rustix::fs::stat(format!("/proc/{thread}/fd/{fd}")) {
        Ok(found) if FileType::from_raw_mode(found.st_mode) == FileType::Socket => Ok(found.st_ino),
        Ok(_) => Err(Errno::NOTSOCK),
        Err(errno) => Err(if errno == Errno::NOENT { Errno::BADF } else { errno }),
    }
}

/// A path that leads to the very file that `handle` is on.
pub fn through(handle: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

/// Where that file is now.
pub fn place(handle: &OwnedFd) -> Result<PathBuf, Errno> {
    std::fs::read_link(through(handle)).map_err(errno)
}
