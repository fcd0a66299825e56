//! Messages between the supervisor and init. No program inside ever holds an end.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Failure, GatewaySocket};

/// A Unix socket ignores all but the first. The others let a filter tell the message that brings init its listener.
pub const CHANNEL_SEND_FLAGS: SendFlags =
    SendFlags::NOSIGNAL.union(SendFlags::CONFIRM).union(SendFlags::DONTROUTE).union(SendFlags::EOR);
const MAX_DESCRIPTORS: usize = 8;
const MAX_BYTES: usize = 32 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Set-up went on without this part. The supervisor decides whether the command may start.
    Lacking(SetupPart, Failure),
    /// With one descriptor for each.
    Gateway(Vec<GatewaySocket>),
    /// With the file system of the private directories, and the table of shared memory if there is one.
    Stores,
    /// With this one of the directories in `Sandbox::reported`.
    Private(usize),
    /// RLIMIT_NPROC holds for this user.
    ProcessLimitBinds,
    /// With the master side of the terminal, if there is one, or the other ends of the three pipes.
    Ready,
    /// With a copy of the command's seccomp listener, where there are no namespaces.
    Listener,
    /// The command was stopped by a signal.
    Stopped,
    /// Under RLIMIT_NPROC, when the command ends: how many processes and threads it started, or `None` if no more could.
    Counted(Option<u64>),
    /// Nothing but init is left.
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetupPart {
    Gateway,
    Processes,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Signalled(u8),
    TimedOut,
    /// `execve` failed with this errno.
    NotStarted(i32),
    /// The command never ran.
    SetupFailed(Failure),
    /// A rule could no longer be held, so the sandbox was ended.
    Aborted(Failure),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start,
    Signal {
        number: i32,
        whole_group: bool,
    },
    /// Stops every process, until `Continue`.
    Suspend,
    Continue,
    /// Whether the time limit runs.
    Clock(bool),
    Kill,
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// For every copy. Init then ends the sandbox.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, CHANNEL_SEND_FLAGS))?;
        Ok(())
    }

    /// Waits for a message. A closed channel is an error.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut bytes = vec![0; MAX_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut read = || {
            retry_on_intr(|| {
                recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
            })
        };
        // A peer that closed with our message unread is reported first, ahead of what it had sent.
        let received = read()
            .or_else(|errno| if errno == rustix::io::Errno::CONNRESET { read() } else { Err(errno) })?;
        bytes.truncate(received.bytes);
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok((serde_json::from_slice(&bytes)?, rights.flatten().collect()))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
