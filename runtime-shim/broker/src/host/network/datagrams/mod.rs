//! Serves UDP and Unix datagram sockets.
//!
//! A real one can send anywhere, with the address in memory that no filter sees, and another thread can swap
//! it for any socket that the broker has just looked at. So the sandbox never has one. It gets a stand-in,
//! which is one end of a socket pair and can reach nothing else. The broker keeps a real socket for each, its
//! twin, and relays each datagram.

mod calls;
mod control;
mod options;
mod stand_in;
mod udp;
mod unix;

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::Pid;

pub use self::calls::BlockedTransfers;
pub use self::options::FIONREAD;
pub use self::stand_in::is_stand_in;
use self::stand_in::{Datagram, Destination, StandIn};
use self::udp::Flows;
use super::address::{Address, PortAllocator};
use super::held::HeldSockets;
use super::{Routes, STAND_INS, SocketArguments, SocketFile};
use crate::caller::Caller;
use crate::{DONE, Reply, returns};

/// The most datagrams that are taken from one socket before the next has its turn.
const BATCH_SIZE: usize = 512;
/// These bits set the epoll keys of a twin and of a flow apart from a stand-in's, which is its inode.
const TWIN_KEY_BIT: u64 = 1 << 62;
const FLOW_KEY_BIT: u64 = 1 << 63;

/// The sandbox's datagram sockets.
pub struct Datagrams {
    events: OwnedFd,
    sockets: HeldSockets<StandIn>,
    /// The epoll keys of the sockets that have more datagrams than could be relayed yet.
    behind: HashSet<u64>,
    flows: Flows,
    ports: PortAllocator,
    routes: Arc<Routes>,
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Datagrams {
    pub fn new(routes: Arc<Routes>, init: Pid) -> Result<Self, Errno> {
        Ok(Self {
            events: epoll::create(CreateFlags::CLOEXEC)?,
            sockets: HeldSockets::new(init),
            behind: HashSet::new(),
            flows: Flows::default(),
            ports: PortAllocator::default(),
            routes,
        })
    }

    pub fn has(&mut self, inode: u64) -> bool {
        self.get(inode).is_ok()
    }

    pub fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    fn get(&mut self, inode: u64) -> Result<&mut StandIn, Errno> {
        self.sockets.get(inode).ok_or(Errno::BADF)
    }

    pub fn create(&mut self, caller: &Caller<'_>, wanted: &SocketArguments) -> Reply {
        self.sockets.make_room()?;
        let socket = StandIn::new(wanted)?;
        let inode = rustix::fs::fstat(&socket.theirs)?.st_ino;
        epoll::add(&self.events, &socket.ours, EventData::new_u64(inode), EventFlags::IN | EventFlags::ET)?;
        epoll::add(
            &self.events,
            &*socket.twin,
            EventData::new_u64(inode | TWIN_KEY_BIT),
            EventFlags::IN | EventFlags::ET,
        )?;
        let fd = caller.give_within(&socket.theirs, STAND_INS, wanted.closes_on_exec())?;
        self.sockets.add(inode, socket, (caller.call.thread, fd));
        returns(fd as usize)
    }

    /// Serves the calls on a stand-in that neither send nor receive.
    pub fn reply(&mut self, name: &str, caller: &Caller<'_>, inode: u64, file: Option<SocketFile>) -> Reply {
        self.drain(inode);
        let socket = self.get(inode)?;
        let ipv6 = socket.is_ipv6();
        match name {
            "connect" => {
                let peer = match Address::from_call(caller)? {
                    Address::Unspecified => None,
                    address => Some(self.peer(inode, Destination { address, file })?),
                };
                self.get(inode).map(|socket| socket.peer = peer).and(DONE)
            }
            "bind" if socket.own.is_some() => Err(Errno::INVAL),
            "bind" if socket.is_unix() => self.bind_to_name(inode, Address::from_call(caller)?).and(DONE),
            "bind" => self.bind_to_port(inode, Some(Address::from_call(caller)?.ip(ipv6)?)).and(DONE),
            "getsockname" => socket
                .name_toward(socket.peer.as_ref().map(|peer| &peer.address))
                .write_to_caller(caller, ipv6),
            "getpeername" => {
                socket.peer.as_ref().ok_or(Errno::NOTCONN)?.address.write_to_caller(caller, ipv6)
            }
            "ioctl" => options::ioctl(caller, socket),
            "getsockopt" => options::get(caller, socket),
            "setsockopt" => options::set(caller, socket),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn peer(&mut self, inode: u64, target: Destination) -> Result<Destination, Errno> {
        let socket = self.get(inode)?;
        if socket.is_unix() {
            return self.unix_peer(target);
        }
        let address = Address::Ip(target.address.target(socket.is_ipv6())?);
        self.bind_to_port(inode, None).map(|()| Destination { address, file: None })
    }

    /// Sends a datagram from the stand-in. It fails with `EAGAIN` if a Unix socket has no room for it.
    fn send(&mut self, inode: u64, to: &Destination, datagram: &Datagram) -> Result<(), Errno> {
        let socket = self.get(inode)?;
        if socket.is_unix() {
            return self.send_to_unix(inode, to, datagram);
        }
        let to = to.address.target(socket.is_ipv6())?;
        self.send_udp(inode, to, datagram)
    }

    /// Relays what the sandbox wrote to the stand-in with calls that the broker did not make.
    fn drain(&mut self, inode: u64) {
        self.behind.remove(&inode);
        for _ in 0..BATCH_SIZE {
            let Ok(Some((to, datagram))) = self.get(inode).map(StandIn::next_written) else { return };
            let Some(to) = to else { continue };
            if self.send(inode, &to, &datagram) == Err(Errno::AGAIN) {
                let _ = self.get(inode).map(|socket| socket.stalled = Some((to, datagram)));
                break;
            }
        }
        self.behind.insert(inode);
    }

    pub fn pump(&mut self) {
        let mut events = Vec::<Event>::with_capacity(BATCH_SIZE);
        let _ = epoll::wait(
            &self.events,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        for key in events.iter().map(|event| { event.data }.u64()).chain(std::mem::take(&mut self.behind)) {
            match key {
                _ if key & FLOW_KEY_BIT != 0 => self.relay_from_flow(key),
                _ if key & TWIN_KEY_BIT != 0 => self.relay_from_twin(key & !TWIN_KEY_BIT),
                inode => self.drain(inode),
            }
        }
    }

    fn relay_from_twin(&mut self, inode: u64) {
        let is_done = match self.get(inode) {
            Ok(socket) if socket.is_unix() => unix::relay(socket),
            Ok(socket) => udp::relay(socket),
            Err(_) => true,
        };
        if !is_done {
            self.behind.insert(inode | TWIN_KEY_BIT);
        }
    }
}
