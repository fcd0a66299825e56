//! Seccomp notifications: system calls that wait for another process to answer.
//!
//! The caller can die while its call waits, and its thread ID can then be reused. What was read by that ID
//! counts only if [`Notifications::is_waiting`] is true afterwards.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::{Filter, check, install};

/// A seccomp listener.
pub struct Notifications(pub OwnedFd);

/// The response to a seccomp notification.
#[derive(Clone, Copy)]
pub enum Answer {
    /// The kernel makes the call, with whatever its memory and descriptors hold by then.
    GoOn,
    Return(i64),
    Fail(rustix::io::Errno),
}

/// A system call that waits for an answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub id: u64,
    /// The caller's thread ID, in the PID namespace of the process that received the notification.
    pub thread: u32,
    pub number: u32,
    pub arguments: [u64; 6],
}

impl Notifications {
    /// Installs a filter that notifies on the calling thread, as `install_filter` does, and returns its
    /// listener.
    pub fn install(program: &Filter) -> io::Result<Self> {
        let listen = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // From Linux 5.19, a signal no longer interrupts a call that we have taken.
        let fd = install(program, listen | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
            .or_else(|_| install(program, listen))?;
        // SAFETY: the call has just returned this descriptor, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    /// Returns false if a filter that we inherited has a listener, as under WSL 2 with mirrored networking.
    /// The kernel allows only one.
    pub fn can_be_installed() -> bool {
        // SAFETY: the call takes no pointer, so it touches none of our memory.
        if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } == 0 {
            return true;
        }
        let is_busy = || {
            let allow_all =
                Filter::from_iter([((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, libc::SECCOMP_RET_ALLOW)]);
            let _ = rustix::thread::set_no_new_privs(true);
            Self::install(&allow_all).is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
        };
        // The filter ends with the thread that installs it.
        let attempt = std::thread::Builder::new().spawn(is_busy);
        !attempt.is_ok_and(|attempt| attempt.join().unwrap_or(false))
    }

    /// Waits for the next notification. Fails if the call has been withdrawn.
    pub fn receive(&self) -> io::Result<Call> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: `call` has the layout that this request writes, and is zero, as it requires.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) })?;
        Ok(Call {
            id: call.id,
            thread: call.pid,
            number: call.data.nr.cast_unsigned(),
            arguments: call.data.args,
        })
    }

    /// Answers a call. An error means that the call is no longer waiting.
    pub fn answer(&self, call: &Call, answer: Answer) -> io::Result<()> {
        let (val, error, flags) = match answer {
            Answer::GoOn => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Return(value) => (value, 0, 0),
            Answer::Fail(errno) => (0, -errno.raw_os_error(), 0),
        };
        let answer = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: `answer` has the layout that this request reads.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) })
            .map(drop)
    }

    /// Returns whether the call still waits. While it does, its thread ID cannot have gone to another thread.
    pub fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: this request reads one u64, which `call.id` is.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const call.id) == 0
        }
    }

    /// Gives the caller a copy of `file`, in place of its descriptor `at` or as its lowest free one.
    pub fn give(
        &self,
        call: &Call,
        file: BorrowedFd<'_>,
        at: Option<u32>,
        close_on_exec: bool,
    ) -> io::Result<u32> {
        let flags = if at.is_some() { libc::SECCOMP_ADDFD_FLAG_SETFD as u32 } else { 0 };
        self.add_descriptor(call, file, (flags, at), close_on_exec)
    }

    /// Gives the caller a copy of `file` as its lowest free descriptor, and answers the call with that
    /// number.
    pub fn answer_with(&self, call: &Call, file: BorrowedFd<'_>, close_on_exec: bool) -> io::Result<()> {
        match self.add_descriptor(call, file, (libc::SECCOMP_ADDFD_FLAG_SEND as u32, None), close_on_exec) {
            // Linux 5.13 lacks `SECCOMP_ADDFD_FLAG_SEND`, and so needs two steps.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                self.answer(call, Answer::Return(self.give(call, file, None, close_on_exec)?.into()))
            }
            sent => sent.map(drop),
        }
    }

    fn add_descriptor(
        &self,
        call: &Call,
        file: BorrowedFd<'_>,
        (flags, at): (u32, Option<u32>),
        close_on_exec: bool,
    ) -> io::Result<u32> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags,
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: at.unwrap_or(0),
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: `request` has the layout that this request reads.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) })
            .map(|number| number as u32)
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
