//! Gives access to the thread whose system call waits for the broker: its arguments, memory, descriptors and
//! paths.
//!
//! A thread can end during a call and its ID can be reused, so a lookup by that ID is only trustworthy if the
//! seccomp notification is still waiting afterwards.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aee_sys::{Answer, Call, Notifications};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::memory::Memory;
use crate::procfs::{procfs_field, procfs_root, read_thread_file, socket_at, terminal_of};
use crate::{Reply, errno, lock};

/// In the place of a directory's descriptor, this stands for the current directory.
pub const AT_FDCWD: i32 = -100;
const PATH_MAX: usize = 4096;
/// The flags for a descriptor that identifies a file, and can neither read nor write it.
pub const O_PATH_FLAGS: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// A program is assumed to open fewer descriptors than this while the broker chooses a number for it.
const SAFE_DISTANCE: i32 = 64;
/// The size of the first attempt to read a path. Most paths are shorter, so most are read from one page.
const FIRST_READ_BYTES: usize = 256;

/// A thread that is blocked in a system call, and the seccomp listener on which to answer it.
pub struct Caller<'a> {
    pub listener: &'a Arc<Notifications>,
    pub call: Call,
    pub memory: Memory,
}

impl<'a> Caller<'a> {
    pub fn new(listener: &'a Arc<Notifications>, call: Call) -> Self {
        Self { listener, call, memory: Memory::new(call.thread) }
    }

    pub fn answer(&self, reply: Reply) {
        if let Some(answer) = reply.unwrap_or_else(|errno| Some(Answer::Fail(errno))) {
            let _ = self.listener.answer(&self.call, answer);
        }
    }

    /// Returns the call's argument at `position`, counted from 0.
    pub fn arg(&self, position: usize) -> u64 {
        self.call.arguments.get(position).copied().unwrap_or(0)
    }

    /// Returns an argument of type `int`. The kernel ignores the upper half of its register.
    pub fn int_arg(&self, position: usize) -> i32 {
        self.arg(position) as i32
    }

    pub fn proc_path(&self, name: impl std::fmt::Display) -> String {
        format!("/proc/{}/{name}", self.call.thread)
    }

    /// Fails with `EINTR` if the call is no longer waiting, since the thread's ID may then be another's.
    fn if_still_waiting<T>(&self, found: Result<T, Errno>) -> Result<T, Errno> {
        if self.listener.is_waiting(&self.call) { found } else { Err(Errno::INTR) }
    }

    pub fn open_proc_entry(&self, name: impl std::fmt::Display, flags: OFlags) -> Result<OwnedFd, Errno> {
        openat(procfs_root()?, format!("{}/{name}", self.call.thread), flags, Mode::empty())
    }

    fn fill(&self, address: u64, buffer: &mut [u8]) -> Result<(), Errno> {
        if buffer.is_empty() || self.memory.read_some(address, buffer)? == buffer.len() {
            self.if_still_waiting(Ok(()))
        } else {
            Err(Errno::FAULT)
        }
    }

    /// Copies bytes from the caller's memory. It allocates `length` bytes, so bound that first.
    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; length];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    pub fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N], Errno> {
        let mut words = [[0; 8]; N];
        self.fill(address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.if_still_waiting(self.memory.file())?.write_all_at(bytes, address).map_err(|_| Errno::FAULT)
    }

    /// Writes `bytes` to a buffer whose `socklen_t` size is at the address `size`. As the kernel does, it
    /// cuts them to fit and stores their whole length at `size`.
    pub fn write_sized(&self, address: u64, size: u64, bytes: &[u8]) -> Result<(), Errno> {
        let room =
            self.read(size, size_of::<u32>())?.first_chunk().copied().map_or(0, u32::from_ne_bytes) as usize;
        self.write(address, bytes.get(..room).unwrap_or(bytes))?;
        self.write(size, &(bytes.len() as u32).to_ne_bytes())
    }

    /// Reads a NUL-terminated string of at most `PATH_MAX` bytes.
    pub fn read_path(&self, address: u64) -> Result<PathBuf, Errno> {
        let read = |buffer: &mut [u8]| {
            let length = self.memory.read_some(address, buffer)?;
            match std::ffi::CStr::from_bytes_until_nul(buffer.get(..length).unwrap_or_default()) {
                Ok(text) => Ok(OsStr::from_bytes(text.to_bytes()).into()),
                Err(_) if length < buffer.len() => Err(Errno::FAULT),
                Err(_) => Err(Errno::NAMETOOLONG),
            }
        };
        match read(&mut [0; FIRST_READ_BYTES]) {
            Err(Errno::NAMETOOLONG) => read(&mut [0; PATH_MAX]),
            short => short,
        }
    }

    pub fn status_field(&self, name: &str, radix: u32) -> Result<u64, Errno> {
        procfs_field(&read_thread_file(self.call.thread, "status")?, name, radix).ok_or(Errno::SRCH)
    }

    /// Returns the ID of the process that the thread belongs to.
    pub fn process_id(&self) -> Result<u64, Errno> {
        self.status_field("Tgid:", 10)
    }

    /// Reads a link, such as `cwd`, in the thread's directory of procfs.
    pub fn read_proc_link(&self, name: impl std::fmt::Display) -> Result<PathBuf, Errno> {
        read_link(procfs_root()?, format!("{}/{name}", self.call.thread))
    }

    /// Returns where `/proc/self` or `/proc/thread-self` leads for the caller, or `None` for any other path.
    pub fn own_process_link(&self, path: &Path) -> Option<Result<PathBuf, Errno>> {
        let rest = match path.to_str()? {
            "/proc/self" => String::new(),
            "/proc/thread-self" => format!("/task/{}", self.call.thread),
            _ => return None,
        };
        Some(self.process_id().map(|process| format!("{process}{rest}").into()))
    }

    /// Returns the path of the caller's controlling terminal, if that is a pseudoterminal.
    pub fn controlling_terminal(&self) -> Option<PathBuf> {
        const PSEUDOTERMINAL_MAJOR: u32 = 136;
        let device = terminal_of(self.call.thread)
            .filter(|device| rustix::fs::major(*device) == PSEUDOTERMINAL_MAJOR)?;
        Some(format!("/dev/pts/{}", rustix::fs::minor(device)).into())
    }

    /// Opens the file behind one of the caller's descriptors with `O_PATH`. `AT_FDCWD` gives its current
    /// directory.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let closed = |errno| if errno == Errno::NOENT { Errno::BADF } else { errno };
        self.open_proc_entry(descriptor_entry(fd), O_PATH_FLAGS).map_err(closed)
    }

    /// Duplicates one of the caller's descriptors with `pidfd_getfd`, which a container's filter may refuse.
    pub fn copy_of_descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let process = Pid::from_raw(self.process_id()? as i32).ok_or(Errno::SRCH)?;
        pidfd_getfd(pidfd_open(process, PidfdFlags::empty())?, fd, PidfdGetfdFlags::empty())
    }

    /// Returns the inode of the socket that the first argument names.
    pub fn socket_inode(&self) -> Result<u64, Errno> {
        self.if_still_waiting(socket_at(self.call.thread, self.int_arg(0)))
    }

    /// Installs `file` in the caller, at the number `at` or else at its lowest free one, and returns that
    /// number.
    pub fn give(&self, file: impl AsFd, at: Option<i32>, close_on_exec: bool) -> Result<i32, Errno> {
        let given = self.listener.give(&self.call, file.as_fd(), at.map(i32::cast_unsigned), close_on_exec);
        given.map(u32::cast_signed).map_err(errno)
    }

    /// Gives the caller `file` as its lowest free descriptor, and answers the call with that number.
    pub fn answer_with_file(&self, file: impl AsFd, close_on_exec: bool) -> Reply {
        self.listener.answer_with(&self.call, file.as_fd(), close_on_exec).map(|()| None).map_err(errno)
    }

    /// Answers an open with a file in memory.
    pub fn answer_with_text(&self, text: &str, close_on_exec: bool) -> Reply {
        let file = std::fs::File::from(rustix::fs::memfd_create("table", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.write_all_at(text.as_bytes(), 0).map_err(errno)?;
        self.answer_with_file(file, close_on_exec)
    }

    /// Like `give`, but prefers a free number in `range`, by which the seccomp filter can recognise calls on
    /// the file. If none can be chosen safely, the file gets the lowest free number.
    pub fn give_within(&self, file: impl AsFd, range: Range<i32>, close_on_exec: bool) -> Result<i32, Errno> {
        self.give_within_replacing(file, range, close_on_exec, |_| false)
    }

    /// Like `give_within`, but may also replace a descriptor for which `is_stale` returns true.
    pub fn give_within_replacing(
        &self,
        file: impl AsFd,
        range: Range<i32>,
        close_on_exec: bool,
        is_stale: impl Fn(i32) -> bool,
    ) -> Result<i32, Errno> {
        static CHOOSING: Mutex<()> = Mutex::new(());
        let _alone = lock(&CHOOSING);
        let is_free = |fd: &i32| self.read_proc_link(descriptor_entry(*fd)) == Err(Errno::NOENT);
        // The kernel gives out the lowest number. If it has come near, another thread may get this one
        // meanwhile.
        let is_far = is_free(&(range.start - 1)) && is_free(&(range.start - SAFE_DISTANCE));
        let free = range.into_iter().filter(|_| is_far).find(|fd| is_free(fd) || is_stale(*fd));
        self.give(&file, free, close_on_exec).or_else(|_| self.give(&file, None, close_on_exec))
    }

    /// Returns whether the caller has an unblocked signal pending, which would interrupt a wait in the
    /// kernel.
    pub fn has_signal(&self) -> bool {
        let status = read_thread_file(self.call.thread, "status").unwrap_or_default();
        let set = |name| procfs_field(&status, name, 16).unwrap_or(0);
        (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
    }
}

/// Returns the name of a descriptor's link in a thread's directory of procfs.
pub fn descriptor_entry(fd: i32) -> String {
    if fd == AT_FDCWD { "cwd".to_owned() } else { format!("fd/{fd}") }
}

pub fn read_link(directory: impl AsFd, path: impl rustix::path::Arg) -> Result<PathBuf, Errno> {
    let target = rustix::fs::readlinkat(directory, path, Vec::with_capacity(FIRST_READ_BYTES))?;
    Ok(std::ffi::OsString::from_vec(target.into_bytes()).into())
}
