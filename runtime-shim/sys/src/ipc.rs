//! System V IPC objects and POSIX message queues, for the broker to use on the sandbox's behalf.
//!
//! Descriptions stay as bytes in the kernel's layout, since the broker copies them to its caller.

use std::ffi::CStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use crate::check;

// These are the kernel's values. libc lacks some of them, and under musl adds a flag to others.
const SHM_STAT: i32 = 13;
const SHM_STAT_ANY: i32 = 15;
const SEM_STAT: i32 = 18;
const SEM_STAT_ANY: i32 = 20;
const MSG_STAT: i32 = 11;
const MSG_STAT_ANY: i32 = 13;

/// The three kinds of System V IPC object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IpcKind {
    SharedMemory,
    Semaphores,
    Messages,
}

impl IpcKind {
    /// Calls `shmget`, `semget` or `msgget`, and returns the object's ID. `size` is the number of bytes or of
    /// semaphores, and is ignored for a queue.
    pub fn get(self, key: i32, size: u64, flags: i32) -> io::Result<i32> {
        let (call, second, third) = match self {
            Self::SharedMemory => (libc::SYS_shmget, size, flags),
            Self::Semaphores => (libc::SYS_semget, size, flags),
            Self::Messages => (libc::SYS_msgget, flags as u64, 0),
        };
        // SAFETY: the call takes no pointer, so it touches none of our memory.
        check(unsafe { libc::syscall(call, key, second, third) }).map(|id| id as i32)
    }

    pub fn remove(self, id: i32) -> io::Result<()> {
        self.control(id, libc::IPC_RMID).map(drop)
    }

    /// Returns the commands that describe the object at an index of the kernel's table: `*_STAT` and
    /// `*_STAT_ANY`.
    pub fn commands_by_index(self) -> [i32; 2] {
        match self {
            Self::SharedMemory => [SHM_STAT, SHM_STAT_ANY],
            Self::Semaphores => [SEM_STAT, SEM_STAT_ANY],
            Self::Messages => [MSG_STAT, MSG_STAT_ANY],
        }
    }

    /// Runs `IPC_STAT` or one of the commands by index, and refuses any other. Returns the call's result, and
    /// the description in the kernel's layout.
    pub fn describe(self, id_or_index: i32, command: i32) -> io::Result<(i64, Vec<u8>)> {
        if command != libc::IPC_STAT && !self.commands_by_index().contains(&command) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.control(id_or_index, command)
    }

    fn control(self, id: i32, command: i32) -> io::Result<(i64, Vec<u8>)> {
        let mut bytes = vec![0u8; self.description_size()];
        let command = command as usize;
        let buffer = bytes.as_mut_ptr().expose_provenance();
        let (call, arguments) = match self {
            Self::SharedMemory => (libc::SYS_shmctl, [command, buffer, 0]),
            Self::Semaphores => (libc::SYS_semctl, [0, command, buffer]),
            Self::Messages => (libc::SYS_msgctl, [command, buffer, 0]),
        };
        // SAFETY: each command that is passed here writes one description at most, and `bytes` has that size.
        check(unsafe { libc::syscall(call, id, arguments[0], arguments[1], arguments[2]) })
            .map(|result| (result, bytes))
    }

    fn description_size(self) -> usize {
        match self {
            Self::SharedMemory => size_of::<libc::shmid_ds>(),
            Self::Semaphores => size_of::<libc::semid_ds>(),
            Self::Messages => size_of::<libc::msqid_ds>(),
        }
    }
}

/// Calls `mq_open`. `name` has no leading slash, and `attributes` is an `mq_attr`.
pub fn open_message_queue(
    name: &CStr,
    flags: i32,
    mode: u32,
    attributes: Option<&[u64; 8]>,
) -> io::Result<OwnedFd> {
    let attributes = attributes.map_or(std::ptr::null(), |words| words.as_ptr());
    // SAFETY: the name ends in NUL, and the attributes are null or of the size that the kernel reads.
    let fd = check(unsafe { libc::syscall(libc::SYS_mq_open, name.as_ptr(), flags, mode, attributes) })?;
    // SAFETY: the call has just returned this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

pub fn unlink_message_queue(name: &CStr) -> io::Result<()> {
    // SAFETY: the name ends in NUL.
    check(unsafe { libc::syscall(libc::SYS_mq_unlink, name.as_ptr()) }).map(drop)
}
