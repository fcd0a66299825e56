//! The thread whose call is waiting: its arguments, memory, descriptors and paths.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use aee_sys::{Answer, Call, Notifications};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, open, openat, openat2};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::{Reply, errno};

pub const CURRENT_DIRECTORY: i32 = -100;
const MAX_PATH_BYTES: usize = 4096;
pub const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// Most paths are shorter, so most are read from one page.
const FIRST_READ_BYTES: usize = 256;

/// The procfs in which callers have the IDs that their calls come with. The sandbox need not have one in view.
static PROCESSES: OnceLock<OwnedFd> = OnceLock::new();
/// A container's filter may refuse the quick way to read another process's memory.
static MUST_OPEN_MEMORY: AtomicBool = AtomicBool::new(false);

pub fn find_processes_in(procfs: OwnedFd) {
    let _ = PROCESSES.set(procfs);
}

pub fn processes() -> Result<BorrowedFd<'static>, Errno> {
    if PROCESSES.get().is_none() {
        find_processes_in(open("/proc", HANDLE, Mode::empty())?);
    }
    PROCESSES.get().map(AsFd::as_fd).ok_or(Errno::NOENT)
}

/// The text of a thread's file in procfs, such as `status`.
pub fn thread_file(thread: impl std::fmt::Display, name: &str) -> Result<String, Errno> {
    let file = openat(processes()?, format!("{thread}/{name}"), OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::with_capacity(4096);
    // Procfs gives whole lines, so a read that leaves much room has reached the end.
    while rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))? > 2048 {
        bytes.reserve(4096);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A number in a `status` file.
pub fn field(status: &str, name: &str, radix: u32) -> Option<u64> {
    status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(name)?.trim(), radix).ok())
}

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
        let open = || {
            let in_mode = |mode: OFlags| self.open_entry("mem", mode | OFlags::CLOEXEC);
            // Init only reads, and has no right to more.
            in_mode(OFlags::RDWR).or_else(|_| in_mode(OFlags::RDONLY)).map(File::from)
        };
        self.memory.get_or_init(|| self.still_own(open())).as_ref().map_err(|errno| *errno)
    }

    pub fn open_entry(&self, name: impl std::fmt::Display, flags: OFlags) -> Result<OwnedFd, Errno> {
        openat(processes()?, format!("{}/{name}", self.call.thread), flags, Mode::empty())
    }

    /// As much as is mapped.
    fn read_some(&self, address: u64, buffer: &mut [u8]) -> Result<usize, Errno> {
        if !MUST_OPEN_MEMORY.load(Ordering::Relaxed) {
            match aee_sys::read_memory(self.call.thread, address, buffer).map_err(errno) {
                Err(Errno::PERM | Errno::NOSYS) => {
                    self.memory()?;
                    MUST_OPEN_MEMORY.store(true, Ordering::Relaxed);
                }
                read => return read.map_err(|_| Errno::FAULT),
            }
        }
        self.memory()?.read_at(buffer, address).map_err(|_| Errno::FAULT)
    }

    fn fill(&self, address: u64, buffer: &mut [u8]) -> Result<(), Errno> {
        if buffer.is_empty() || self.read_some(address, buffer)? == buffer.len() {
            Ok(())
        } else {
            Err(Errno::FAULT)
        }
    }

    /// Bound `length` first.
    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; length];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N], Errno> {
        let mut words = [[0; 8]; N];
        self.fill(address, words.as_flattened_mut())?;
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
        let read = |buffer: &mut [u8]| {
            let length = self.read_some(address, buffer)?;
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

    pub fn status(&self, name: &str, radix: u32) -> Result<u64, Errno> {
        field(&thread_file(self.call.thread, "status")?, name, radix).ok_or(Errno::SRCH)
    }

    /// Where the link of that name in the thread's own directory of procfs leads.
    pub fn link(&self, name: impl std::fmt::Display) -> Result<PathBuf, Errno> {
        read_link(processes()?, format!("{}/{name}", self.call.thread))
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
        self.open_entry(descriptor_entry(fd), HANDLE).map_err(closed)
    }

    /// The open file itself. A container's filter may refuse this.
    pub fn copy_of_descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let process = Pid::from_raw(self.status("Tgid:", 10)? as i32).ok_or(Errno::SRCH)?;
        pidfd_getfd(pidfd_open(process, PidfdFlags::empty())?, fd, PidfdGetfdFlags::empty())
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
        let status = thread_file(self.call.thread, "status").unwrap_or_default();
        let set = |name| field(&status, name, 16).unwrap_or(0);
        (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
    }
}

/// The name, in a thread's directory of procfs, of what a call's descriptor stands for.
pub fn descriptor_entry(fd: i32) -> String {
    if fd == CURRENT_DIRECTORY { "cwd".to_owned() } else { format!("fd/{fd}") }
}

pub fn read_link(directory: impl AsFd, path: impl rustix::path::Arg) -> Result<PathBuf, Errno> {
    let target = rustix::fs::readlinkat(directory, path, Vec::with_capacity(FIRST_READ_BYTES))?;
    Ok(std::ffi::OsString::from_vec(target.into_bytes()).into())
}

/// The device number of a thread's controlling terminal, or 0 if it has none.
pub fn terminal_of(thread: impl std::fmt::Display) -> Option<u64> {
    thread_file(thread, "stat").ok()?.rsplit(')').next()?.split_whitespace().nth(4)?.parse().ok()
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
