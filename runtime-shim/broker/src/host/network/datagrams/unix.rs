//! Carries a Unix datagram to another stand-in, or to a socket of the host's that a rule names.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::super::SocketFile;
use super::super::address::Address;
use super::stand_in::{self, Datagram, Destination, StandIn};
use super::{BATCH_SIZE, Datagrams};
use crate::procfs::magic_link_to;

impl Datagrams {
    /// Returns the twin of an unbound Unix socket, for init to bind to a path.
    pub fn unbound_unix_twin(&mut self, inode: u64) -> Option<Arc<OwnedFd>> {
        let socket = self.get(inode).ok().filter(|socket| socket.is_unix() && socket.own.is_none())?;
        Some(Arc::clone(&socket.twin))
    }

    /// Notes that init has bound the twin with the inode `twin` to a path.
    pub fn note_bound(&mut self, twin: u64, name: Address, file: SocketFile) {
        let is_its_own = |socket: &StandIn| {
            socket.is_unix()
                && socket.own.is_none()
                && rustix::fs::fstat(&*socket.twin).is_ok_and(|found| found.st_ino == twin)
        };
        let inode = self.sockets.iter().find(|(_, socket)| is_its_own(socket)).map(|(inode, _)| inode);
        if let Some(socket) = inode.and_then(|inode| self.sockets.get(inode)) {
            socket.own = Some(name);
            socket.file = Some(file);
        }
    }

    /// Binds the stand-in to an abstract name. The name is only noted here, and the host never sees it.
    pub(super) fn bind_to_name(&mut self, inode: u64, asked: Address) -> Result<(), Errno> {
        let address = asked.as_abstract_name(inode)?;
        if self.unix_receiver(&Destination { address: address.clone(), file: None }).is_ok() {
            return Err(Errno::ADDRINUSE);
        }
        self.get(inode).map(|socket| socket.own = Some(address))
    }

    /// Returns the inode of the stand-in at `to`, or `None` if that is a file which no stand-in is bound to.
    fn unix_receiver(&mut self, to: &Destination) -> Result<Option<u64>, Errno> {
        let is_there = |socket: &StandIn| match &to.file {
            Some(file) => socket.file.as_ref() == Some(file),
            None => socket.own.as_ref() == Some(&to.address),
        };
        let receiver = self.sockets.find_open(|socket| is_there(socket).then_some(()));
        match (&to.address, &to.file) {
            (Address::Path(_), Some(_)) => Ok(receiver),
            (Address::Path(_), None) => Err(Errno::NOENT),
            (Address::Abstract(_), None) => receiver.map(Some).ok_or(Errno::CONNREFUSED),
            _ => Err(Errno::INVAL),
        }
    }

    pub(super) fn unix_peer(&mut self, target: Destination) -> Result<Destination, Errno> {
        match (self.unix_receiver(&target)?, &target.file) {
            (Some(receiver), _) => {
                Ok(Destination { address: self.get(receiver)?.name_toward(None), ..target })
            }
            (None, file) => {
                let probe =
                    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
                net::connect(probe, &address_of(file.as_ref())?).map(|()| target)
            }
        }
    }

    pub(super) fn send_to_unix(
        &mut self,
        inode: u64,
        to: &Destination,
        datagram: &Datagram,
    ) -> Result<(), Errno> {
        let Some(receiver) = self.unix_receiver(to)? else {
            return stand_in::send(&self.get(inode)?.twin, Some(&address_of(to.file.as_ref())?), datagram);
        };
        let from = self.get(inode)?.name_toward(None);
        let receiver = self.get(receiver)?;
        if receiver.peer.as_ref().is_some_and(|peer| peer.address != from) {
            return Err(Errno::PERM);
        }
        receiver.deliver(from, datagram)
    }
}

fn address_of(file: Option<&SocketFile>) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new(magic_link_to(&*file.ok_or(Errno::NOENT)?.handle))
}

/// Passes on what the host's programs have sent to the socket's file. Returns whether none is left.
pub fn relay(socket: &mut StandIn) -> bool {
    for _ in 0..BATCH_SIZE {
        let Ok((_, _, from)) = net::recvfrom(&*socket.twin, &mut [0u8; 0], RecvFlags::PEEK) else {
            return true;
        };
        let from = from.and_then(|from| SocketAddrUnix::try_from(from).ok());
        let path =
            from.as_ref().and_then(|from| Some(Address::Path(OsStr::from_bytes(from.path_bytes()?).into())));
        let delivered = stand_in::receive(&socket.twin, RecvFlags::PEEK)
            .and_then(|datagram| socket.deliver(path.unwrap_or(Address::Abstract(Vec::new())), &datagram));
        // The datagram stays with the twin, and so makes its sender wait.
        if delivered == Err(Errno::AGAIN) {
            return false;
        }
        let _ = stand_in::receive(&socket.twin, RecvFlags::empty());
    }
    false
}
