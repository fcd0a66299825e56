//! Messages between the supervisor and init.
//!
//! Each message is one JSON value in one `SOCK_SEQPACKET` packet, and may carry descriptors. No program
//! inside the sandbox ever holds an end of a channel to init.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aee_plan::Protocol;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use rustix::process::{Pid, WaitStatus};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Failure;

/// The flags of every `sendmsg` on a channel. A Unix socket ignores all but `NOSIGNAL`. The others let a
/// seccomp filter recognise the message that brings init the listener.
pub const CHANNEL_SEND_FLAGS: SendFlags =
    SendFlags::NOSIGNAL.union(SendFlags::CONFIRM).union(SendFlags::DONTROUTE).union(SendFlags::EOR);
/// The flags of every `recvmsg` on a channel. They let a seccomp filter recognise the launcher's.
pub const CHANNEL_RECEIVE_FLAGS: RecvFlags =
    RecvFlags::CMSG_CLOEXEC.union(RecvFlags::from_bits_retain(CHANNEL_SEND_FLAGS.bits()));
const MAX_DESCRIPTORS: usize = 8;
const MAX_BYTES: usize = 32 << 10;

/// A message from init to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Set-up went on without this part. The supervisor decides whether the command may start.
    Lacking(SetupPart, Failure),
    /// The gateway's sockets are open. The message carries one descriptor for each entry.
    Gateway(Vec<GatewaySocket>),
    /// The message carries the tmpfs of the private directories, then /proc/sysvipc/shm if the kernel has it.
    Stores,
    /// The message carries the directory that has this index in `Sandbox::reported`.
    Private(usize),
    /// The kernel enforces RLIMIT_NPROC on this user, as it does not on the host's root.
    ProcessLimitBinds,
    /// Set-up is done, and init waits for `Order::Start`. The message carries the other ends of the three
    /// pipes, or else the terminal's master side if there is a terminal.
    Ready,
    /// The message carries a copy of the command's seccomp listener. Init sends it only in `landlock_only`
    /// mode.
    Listener,
    /// The command was stopped by a signal.
    Stopped,
    /// Says how many processes and threads the command started, or `None` if the limit allowed no more. Init
    /// sends it when the command ends, if RLIMIT_NPROC was set.
    Counted(Option<u64>),
    /// The sandbox has ended, and no process but init is left.
    Ended(Ending),
}

/// The purpose of a socket that init sends to the gateway.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum GatewaySocket {
    Dns,
    Listener(Protocol),
    Netfilter,
}

/// A part of the sandbox that set-up can go on without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetupPart {
    /// The sockets and nftables rules that lead to the gateway.
    Gateway,
    /// A /proc of the sandbox's own.
    Processes,
}

/// How the sandbox ended.
#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Signalled(u8),
    TimedOut,
    /// `execve` failed with this errno.
    NotStarted(i32),
    /// The command never ran.
    SetupFailed(Failure),
    /// A rule could no longer be enforced, so the sandbox was ended.
    Aborted(Failure),
}

impl From<WaitStatus> for Ending {
    fn from(status: WaitStatus) -> Self {
        let signalled = status.terminating_signal().map(|number| Self::Signalled(number as u8));
        signalled.unwrap_or(Self::Exited(status.exit_status().unwrap_or(0) as u8))
    }
}

/// A message from the supervisor to init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start,
    /// Sends a signal to the command, or to its whole process group.
    Signal {
        number: i32,
        whole_group: bool,
    },
    /// Stops every process, until `Continue`.
    Suspend,
    Continue,
    /// Resumes the time limit's clock if true, and stops it if false.
    Clock(bool),
    /// The message carries a socket, over which the broker takes new file rules and then answers.
    ReplaceRules,
    /// The broker forgets which denials and changes it has reported. A new command has heard of none of the
    /// first, and a snapshot divides the second.
    ReportAgain,
    Kill,
}

/// One end of a socket pair that carries messages and descriptors.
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

    /// Shuts the socket down, for every copy of this descriptor. If it is the control channel, init then ends
    /// the sandbox.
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

    /// Has the kernel say which process sent each message that arrives at this end.
    pub fn name_senders(&self) -> io::Result<()> {
        Ok(rustix::net::sockopt::set_socket_passcred(&self.0, true)?)
    }

    /// Returns whether `receive` would return at once.
    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Waits for a message. A closed channel is an error.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.receive_with_sender().map(|(message, descriptors, _)| (message, descriptors))
    }

    /// Waits for a message, and also returns its sender if `name_senders` was called.
    pub fn receive_with_sender<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>, Option<Pid>)> {
        let mut bytes = vec![0; MAX_BYTES];
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS), ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut read = || {
            retry_on_intr(|| {
                recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, CHANNEL_RECEIVE_FLAGS)
            })
        };
        // If the peer closed with our message unread, the kernel reports ECONNRESET first, ahead of what the
        // peer had sent.
        let received = read()
            .or_else(|errno| if errno == rustix::io::Errno::CONNRESET { read() } else { Err(errno) })?;
        bytes.truncate(received.bytes);
        let message = serde_json::from_slice(&bytes)?;
        let (mut descriptors, mut sender) = (Vec::new(), None);
        for attached in control.drain() {
            match attached {
                RecvAncillaryMessage::ScmRights(rights) => descriptors.extend(rights),
                RecvAncillaryMessage::ScmCredentials(credentials) => sender = Some(credentials.pid),
                _ => {}
            }
        }
        Ok((message, descriptors, sender))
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
