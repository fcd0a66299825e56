//! The thread whose call is waiting: its arguments, memory, descriptors and paths.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use aee_sys::{Answer, Call, Notifications};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, open, openat};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::memory::Memory;
use crate::{Reply, errno, lock};

pub const AT_FDCWD: i32 = -100;
const MAX_PATH_BYTES: usize = 4096;
pub const O_PATH_FLAGS: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// More descriptors than a program opens while the broker chooses one.
const SAFE_DISTANCE: i32 = 64;
/// Most paths are shorter, so most are read from one page.
const FIRST_READ_BYTES: usize = 256;

/// The procfs in which callers have the IDs that their calls come with. The sandbox need not have one in view.
static PROCFS_ROOT: OnceLock<OwnedFd> = OnceLock::new();

pub fn set_procfs_root(procfs: OwnedFd) {
    let _ = PROCFS_ROOT.set(procfs);
}

pub fn procfs_root() -> Result<BorrowedFd<'static>, Errno> {
    if PROCFS_ROOT.get().is_none() {
        set_procfs_root(open("/proc", O_PATH_FLAGS, Mode::empty())?);
    }
    PROCFS_ROOT.get().map(AsFd::as_fd).ok_or(Errno::NOENT)
}

/// The text of a thread's file in procfs, such as `status`.
pub fn read_thread_file(thread: impl std::fmt::Display, name: &str) -> Result<String, Errno> {
    let file = openat(procfs_root()?, format!("{thread}/{name}"), OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::with_capacity(4096);
    // Procfs gives whole lines, so a read that leaves much room has reached the end.
    while rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))? > 2048 {
        bytes.reserve(4096);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A number in a `status` file.
pub fn procfs_field(status: &str, name: &str, radix: u32) -> Option<u64> {
    status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(name)?.trim(), radix).ok())
}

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

    pub fn arg(&self, position: usize) -> u64 {
        self.call.arguments.get(position).copied().unwrap_or(0)
    }

    /// The kernel ignores the upper half of such an argument.
    pub fn int_arg(&self, position: usize) -> i32 {
        self.arg(position) as i32
    }

    pub fn proc_path(&self, name: impl std::fmt::Display) -> String {
        format!("/proc/{}/{name}", self.call.thread)
    }

    /// What was found by the thread's ID is the caller's only if its call is still waiting afterwards.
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

    /// Bound `length` first.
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

    /// Fills a buffer whose size is at `size`, and leaves the whole length there.
    pub fn write_sized(&self, address: u64, size: u64, bytes: &[u8]) -> Result<(), Errno> {
        let room = self.read(size, 4)?.first_chunk().copied().map_or(0, u32::from_ne_bytes) as usize;
        self.write(address, bytes.get(..room).unwrap_or(bytes))?;
        self.write(size, &(bytes.len() as u32).to_ne_bytes())
    }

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
            Err(Errno::NAMETOOLONG) => read(&mut [0; MAX_PATH_BYTES]),
            short => short,
        }
    }

    pub fn status_field(&self, name: &str, radix: u32) -> Result<u64, Errno> {
        procfs_field(&read_thread_file(self.call.thread, "status")?, name, radix).ok_or(Errno::SRCH)
    }

    /// Where the link of that name in the thread's own directory of procfs leads.
    pub fn read_proc_link(&self, name: impl std::fmt::Display) -> Result<PathBuf, Errno> {
        read_link(procfs_root()?, format!("{}/{name}", self.call.thread))
    }

    /// Where `/proc/self` or `/proc/thread-self` leads for it. `None` for any other path.
    pub fn own_process_link(&self, path: &Path) -> Option<Result<PathBuf, Errno>> {
        let rest = match path.to_str()? {
            "/proc/self" => String::new(),
            "/proc/thread-self" => format!("/task/{}", self.call.thread),
            _ => return None,
        };
        Some(self.status_field("Tgid:", 10).map(|process| format!("{process}{rest}").into()))
    }

    /// The path of its controlling terminal, if that is a pseudoterminal.
    pub fn controlling_terminal(&self) -> Option<PathBuf> {
        const PSEUDOTERMINAL_MAJOR: u32 = 136;
        let device = terminal_of(self.call.thread)
            .filter(|device| rustix::fs::major(*device) == PSEUDOTERMINAL_MAJOR)?;
        Some(format!("/dev/pts/{}", rustix::fs::minor(device)).into())
    }

    /// A handle on the file behind a descriptor, which neither reads nor writes it.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let closed = |errno| if errno == Errno::NOENT { Errno::BADF } else { errno };
        self.open_proc_entry(descriptor_entry(fd), O_PATH_FLAGS).map_err(closed)
    }

    /// The open file itself. A container's filter may refuse this.
    pub fn copy_of_descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let process = Pid::from_raw(self.status_field("Tgid:", 10)? as i32).ok_or(Errno::SRCH)?;
        pidfd_getfd(pidfd_open(process, PidfdFlags::empty())?, fd, PidfdGetfdFlags::empty())
    }

    /// The inode of the socket that the first argument names.
    pub fn socket_inode(&self) -> Result<u64, Errno> {
        self.if_still_waiting(socket_at(self.call.thread, self.int_arg(0)))
    }

    /// Returns the caller's new descriptor, which is `at` or its lowest free one.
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

    /// As `give`, at a free number in `range`, where the filter can tell its calls. It may have to be another.
    pub fn give_within(&self, file: impl AsFd, range: Range<i32>, close_on_exec: bool) -> Result<i32, Errno> {
        static CHOOSING: Mutex<()> = Mutex::new(());
        let (_alone, is_free) =
            (lock(&CHOOSING), |fd: &i32| self.read_proc_link(descriptor_entry(*fd)) == Err(Errno::NOENT));
        // The kernel gives out the lowest number. If it has come near, another thread may get this one meanwhile.
        let is_far = is_free(&(range.start - 1)) && is_free(&(range.start - SAFE_DISTANCE));
        let free = range.into_iter().filter(|_| is_far).find(is_free);
        self.give(&file, free, close_on_exec).or_else(|_| self.give(&file, None, close_on_exec))
    }

    /// Whether a call of the kernel's own would be interrupted by now.
    pub fn has_signal(&self) -> bool {
        let status = read_thread_file(self.call.thread, "status").unwrap_or_default();
        let set = |name| procfs_field(&status, name, 16).unwrap_or(0);
        (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
    }
}

/// The name, in a thread's directory of procfs, of what a call's descriptor stands for.
pub fn descriptor_entry(fd: i32) -> String {
    if fd == AT_FDCWD { "cwd".to_owned() } else { format!("fd/{fd}") }
}

pub fn read_link(directory: impl AsFd, path: impl rustix::path::Arg) -> Result<PathBuf, Errno> {
    let target = rustix::fs::readlinkat(directory, path, Vec::with_capacity(FIRST_READ_BYTES))?;
    Ok(std::ffi::OsString::from_vec(target.into_bytes()).into())
}

/// The device number of a thread's controlling terminal, or 0 if it has none.
pub fn terminal_of(thread: impl std::fmt::Display) -> Option<u64> {
    read_thread_file(thread, "stat").ok()?.rsplit(')').next()?.split_whitespace().nth(4)?.parse().ok()
}

pub fn socket_at(thread: u32, fd: impl std::fmt::Display) -> Result<u64, Errno> {
    match rustix::fs::stat(format!("/proc/{thread}/fd/{fd}")) {
        Ok(found) if FileType::from_raw_mode(found.st_mode) == FileType::Socket => Ok(found.st_ino),
        Ok(_) => Err(Errno::NOTSOCK),
        Err(errno) => Err(if errno == Errno::NOENT { Errno::BADF } else { errno }),
    }
}

/// The mode of the file behind a thread's descriptor, with its kind.
pub fn descriptor_mode(thread: u32, fd: i32) -> Result<u32, Errno> {
    Ok(rustix::fs::statat(procfs_root()?, format!("{thread}/fd/{fd}"), AtFlags::empty())?.st_mode)
}

/// A path that leads to the very file that `handle` is on.
pub fn magic_link_to(handle: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}
