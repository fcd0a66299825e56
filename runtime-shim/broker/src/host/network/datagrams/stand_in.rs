//! Holds one datagram socket of the sandbox's: the socket pair that carries its bytes, and what a pair cannot
//! carry.
//!
//! Each datagram's source and control messages wait beside it in an envelope. The sandbox can read a datagram
//! without the broker, so envelopes are matched to what is left by their lengths.

use std::collections::{HashMap, VecDeque};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aee_confine::OWN_ADDRESSES;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, Mode};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, UCred, sockopt,
};

use super::super::address::{Address, any, loopback};
use super::super::{SocketArguments, SocketFile};
use crate::errno;

/// The kernel's limit for the descriptors of one message (`SCM_MAX_FD`).
const MAX_RIGHTS: usize = 253;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_RIGHTS), ScmCredentials(1));
/// Plain reads take datagrams and leave their envelopes. Stale ones are dropped once there are this many.
const TIDY_AT: usize = 1024;
/// If more envelopes than this remain even then, the oldest are dropped.
const MAX_ENVELOPES: usize = 16 * TIDY_AT;

/// Recognises a stand-in by its mode. It has the sticky bit, so that init can tell its calls from those of
/// other sockets.
pub fn is_stand_in(mode: u32) -> bool {
    FileType::from_raw_mode(mode) == FileType::Socket && Mode::from_raw_mode(mode).contains(Mode::SVTX)
}

/// What the sandbox has in the place of a datagram socket.
pub struct StandIn {
    /// A copy of the sandbox's end.
    pub theirs: OwnedFd,
    /// The broker's end of the pair.
    pub ours: OwnedFd,
    /// The real socket. It holds the options and the socket's file, and makes the kernel's own control
    /// messages.
    pub twin: Arc<OwnedFd>,
    pub family: AddressFamily,
    /// The bound address, as the sandbox knows it.
    pub own: Option<Address>,
    pub file: Option<SocketFile>,
    pub peer: Option<Destination>,
    /// The options that the twin does not take.
    pub remembered: HashMap<(i32, i32), Vec<u8>>,
    /// The address that each twin which has sent to this one stands for, by its real port.
    pub senders: HashMap<u16, SocketAddr>,
    /// Where a message with descriptors goes. Only the kernel can take those from the sandbox, so that call
    /// continues.
    pub target_of_rights: Option<Destination>,
    /// A datagram that the sandbox has written, and for which the receiver has no room yet.
    pub stalled: Option<(Destination, Datagram)>,
    /// There is one envelope for each datagram that waits to be read.
    envelopes: VecDeque<Envelope>,
    error: Option<Errno>,
}

/// Where a datagram is sent.
#[derive(Clone)]
pub struct Destination {
    pub address: Address,
    /// The socket file, if the address is a path.
    pub file: Option<SocketFile>,
}

/// One datagram, with all that travels beside its bytes.
#[derive(Default)]
pub struct Datagram {
    pub bytes: Vec<u8>,
    /// A UDP socket's control messages, in the kernel's layout.
    pub control: Vec<u8>,
    /// The descriptors that a Unix datagram carries.
    pub rights: Vec<OwnedFd>,
    /// The credentials of a Unix datagram's sender.
    pub sender: Option<UCred>,
    /// The flags of the call that sends it.
    pub flags: i32,
}

#[derive(Clone)]
struct Envelope {
    /// This is `None` for the empty datagram that only wakes a reader, so that it hears of an error.
    source: Option<Address>,
    length: usize,
    control: Vec<u8>,
    sender: Option<UCred>,
}

impl StandIn {
    pub fn new(wanted: &SocketArguments) -> Result<Self, Errno> {
        let (theirs, ours) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, wanted.broker_flags(), None)?;
        rustix::fs::fchmod(&theirs, Mode::RWXU | Mode::RWXG | Mode::RWXO | Mode::SVTX)?;
        // Each datagram then comes with its sender, which also tells an empty one from the end of the stream.
        sockopt::set_socket_passcred(&ours, true)?;
        let twin = net::socket_with(
            wanted.family,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        if wanted.family != AddressFamily::UNIX {
            aee_sys::tie_to_loopback(twin.as_fd()).map_err(errno)?;
        }
        if wanted.family == AddressFamily::INET6 {
            sockopt::set_ipv6_v6only(&twin, false)?;
        }
        Ok(Self {
            theirs,
            ours,
            twin: Arc::new(twin),
            family: wanted.family,
            own: None,
            file: None,
            peer: None,
            remembered: HashMap::new(),
            senders: HashMap::new(),
            target_of_rights: None,
            stalled: None,
            envelopes: VecDeque::new(),
            error: None,
        })
    }

    pub fn is_ipv6(&self) -> bool {
        self.family == AddressFamily::INET6
    }

    pub fn is_unix(&self) -> bool {
        self.family == AddressFamily::UNIX
    }

    pub fn is_set(&self, option: (i32, i32)) -> bool {
        self.remembered.get(&option).is_some_and(|value| value.iter().any(|byte| *byte != 0))
    }

    /// Returns the address that `to` would see this socket's datagrams come from.
    pub fn name_toward(&self, to: Option<&Address>) -> Address {
        let unbound = if self.is_unix() {
            Address::Abstract(Vec::new())
        } else {
            Address::Ip((any(self.is_ipv6()), 0).into())
        };
        let [v4, v6] = OWN_ADDRESSES;
        match (self.own.clone().unwrap_or(unbound), to) {
            (Address::Ip(own), Some(Address::Ip(to))) if own.ip().is_unspecified() => {
                let outward = if to.is_ipv6() { v6 } else { v4 };
                Address::Ip(
                    (if to.ip().is_loopback() { loopback(to.is_ipv6()) } else { outward }, own.port()).into(),
                )
            }
            (own, _) => own,
        }
    }

    /// Returns the next datagram that the sandbox wrote, and where it goes if it has anywhere to go.
    pub fn next_written(&mut self) -> Option<(Option<Destination>, Datagram)> {
        if let Some((to, datagram)) = self.stalled.take() {
            return Some((Some(to), datagram));
        }
        let datagram =
            receive(&self.ours, RecvFlags::empty()).ok().filter(|datagram| datagram.sender.is_some())?;
        let named = self.target_of_rights.clone().filter(|_| !datagram.rights.is_empty());
        Some((named.or_else(|| self.peer.clone()), datagram))
    }

    /// Queues a datagram for the sandbox to read. It fails with `EAGAIN` if there is no room.
    pub fn deliver(&mut self, from: Address, datagram: &Datagram) -> Result<(), Errno> {
        self.enqueue(Some(from), datagram)
    }

    fn enqueue(&mut self, source: Option<Address>, datagram: &Datagram) -> Result<(), Errno> {
        if self.envelopes.len() >= TIDY_AT {
            self.drop_envelopes_of_read_datagrams()?;
            self.envelopes.drain(..self.envelopes.len().saturating_sub(MAX_ENVELOPES));
        }
        send(&self.ours, None, datagram)?;
        let Datagram { bytes, control, sender, .. } = datagram;
        self.envelopes.push_back(Envelope {
            source,
            length: bytes.len(),
            control: control.clone(),
            sender: *sender,
        });
        Ok(())
    }

    pub fn is_shut_for_writing(&self) -> bool {
        let mut polled = [PollFd::new(&self.ours, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    /// Makes the next call that the broker serves on the socket fail with `errno`.
    pub fn fail_later(&mut self, errno: Errno, wakes_reader: bool) {
        if self.error.replace(errno).is_none() && wakes_reader {
            let _ = self.enqueue(None, &Datagram::default());
        }
    }

    pub fn take_error(&mut self) -> Result<(), Errno> {
        let Some(errno) = self.error.take() else { return Ok(()) };
        self.drop_envelopes_of_read_datagrams()?;
        if self.envelopes.pop_front_if(|envelope| envelope.source.is_none()).is_some() {
            let _ = receive(&self.theirs, RecvFlags::empty());
        }
        Err(errno)
    }

    /// Returns the next datagram for the sandbox, and its source. It never blocks.
    pub fn take(&mut self, peeks: bool) -> Result<(Address, Datagram), Errno> {
        self.take_error()?;
        loop {
            self.drop_envelopes_of_read_datagrams()?;
            let Some(Envelope { source, control, sender, .. }) = self.envelopes.front().cloned() else {
                // A socket that was shut down reads as empty, with no source.
                return receive(&self.theirs, RecvFlags::PEEK)
                    .map(|_| (Address::Unspecified, Datagram::default()));
            };
            let peeks = peeks && source.is_some();
            let datagram = receive(&self.theirs, if peeks { RecvFlags::PEEK } else { RecvFlags::empty() })?;
            self.envelopes.pop_front_if(|_| !peeks);
            if let Some(source) = source {
                return Ok((source, Datagram { control, sender, ..datagram }));
            }
        }
    }

    fn drop_envelopes_of_read_datagrams(&mut self) -> Result<(), Errno> {
        let Ok(next) = next_length(&self.theirs) else {
            self.envelopes.clear();
            return Ok(());
        };
        let unread = ioctl_fionread(&self.theirs)? as usize;
        let mut noted: usize = self.envelopes.iter().map(|envelope| envelope.length).sum();
        while let Some(read) = self.envelopes.pop_front_if(|first| noted > unread || first.length != next) {
            noted -= read.length;
        }
        Ok(())
    }
}

pub fn next_length(socket: &OwnedFd) -> Result<usize, Errno> {
    net::recv(socket, &mut [0u8; 0], RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::TRUNC)
        .map(|(_, length)| length)
}

/// Receives a datagram from a Unix socket. It never blocks.
pub fn receive(socket: &OwnedFd, flags: RecvFlags) -> Result<Datagram, Errno> {
    let mut datagram = Datagram { bytes: vec![0; next_length(socket)?], ..Datagram::default() };
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut datagram.bytes)], &mut control, flags)?;
    datagram.bytes.truncate(received.bytes);
    for message in control.drain() {
        match message {
            RecvAncillaryMessage::ScmRights(rights) => datagram.rights.extend(rights),
            RecvAncillaryMessage::ScmCredentials(sender) => datagram.sender = Some(sender),
            _ => {}
        }
    }
    Ok(datagram)
}

/// Sends a datagram on a Unix socket. It never blocks.
pub fn send(socket: &OwnedFd, to: Option<&net::SocketAddrUnix>, datagram: &Datagram) -> Result<(), Errno> {
    let rights: Vec<_> = datagram.rights.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !rights.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&rights));
    }
    let bytes = [IoSlice::new(&datagram.bytes)];
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    match to {
        Some(to) => net::sendmsg_addr(socket, to, &bytes, &mut control, flags).map(drop),
        None => net::sendmsg(socket, &bytes, &mut control, flags).map(drop),
    }
}
