//! UDP. A real UDP socket can send anywhere, with the address in memory that no filter sees, so the
//! sandbox never has one. It gets one end of a socket pair, and the broker carries each datagram on.

use std::collections::{HashMap, VecDeque};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aee_confine::OWN_ADDRESSES;
use aee_plan::Protocol;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};
use rustix::process::Pid;

use super::address::{Address, Binding, Ports, any, is_inside, loopback};
use super::held::Held;
use super::{Routes, STAND_INS, Wanted};
use crate::caller::Caller;
use crate::{DONE, GO_ON, Reply, errno, returns};

pub const MAX_DATAGRAM: usize = 65_527;
const MAX_FLOWS: usize = 2048;
/// How long a flow outlives its socket, so that the gateway can still ask where it was going.
const LINGER: Duration = Duration::from_secs(5);
/// Datagrams taken from one socket before the next has its turn.
const AT_ONCE: usize = 512;
/// Sets a flow's key apart from an inode.
const FLOW: u64 = 1 << 63;

const SOCKET_LEVEL: i32 = 1;
const UDP: i32 = 17;
const REUSE_ADDRESS: (i32, i32) = (SOCKET_LEVEL, 2);
const REUSE_PORT: (i32, i32) = (SOCKET_LEVEL, 15);
const V6_ONLY: (i32, i32) = (41, 26);

pub struct Datagrams {
    events: OwnedFd,
    sockets: Held<StandIn>,
    flows: HashMap<u64, Flow>,
    /// By socket and target.
    flow_keys: HashMap<(u64, SocketAddr), u64>,
    last_key: u64,
    ports: Ports,
    routes: Arc<Routes>,
}

pub struct StandIn {
    /// A copy of the sandbox's end.
    pub theirs: OwnedFd,
    ours: OwnedFd,
    pub ipv6: bool,
    own: Option<Binding>,
    pub peer: Option<SocketAddr>,
    /// The source and length of each datagram that waits to be read.
    sources: VecDeque<(SocketAddr, u64)>,
    options: HashMap<(i32, i32), i32>,
}

struct Flow {
    socket: UdpSocket,
    owner: u64,
    target: SocketAddr,
    used: Instant,
}

impl StandIn {
    fn is_set(&self, option: (i32, i32)) -> bool {
        self.options.get(&option).is_some_and(|value| *value != 0)
    }

    /// Of the next datagram.
    pub fn source(&mut self) -> Option<SocketAddr> {
        // The sandbox may have taken some with a plain `read`.
        let unread = rustix::io::ioctl_fionread(&self.theirs).ok()?;
        let mut noted: u64 = self.sources.iter().map(|(_, length)| length).sum();
        while noted > unread {
            noted -= self.sources.pop_front()?.1;
        }
        self.sources.front().map(|(source, _)| *source)
    }

    pub fn note_read(&mut self) {
        self.sources.pop_front();
    }

    fn deliver(&mut self, from: SocketAddr, bytes: &[u8]) {
        let is_wanted = self.peer.is_none_or(|peer| peer == from);
        if self.sources.len() >= AT_ONCE {
            self.source();
            self.sources.drain(..self.sources.len().saturating_sub(8 * AT_ONCE));
        }
        if is_wanted && net::send(&self.ours, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok() {
            self.sources.push_back((from, bytes.len() as u64));
        }
    }

    /// Where `to` would see its datagrams come from.
    fn seen_by(&self, to: Option<SocketAddr>) -> SocketAddr {
        let own = self.own.map_or((any(self.ipv6), 0).into(), |own| own.address);
        let [v4, v6] = OWN_ADDRESSES;
        match to.filter(|_| own.ip().is_unspecified()) {
            Some(to) if to.ip().is_loopback() => (loopback(to.is_ipv6()), own.port()).into(),
            Some(to) => (if to.is_ipv6() { v6 } else { v4 }, own.port()).into(),
            None => own,
        }
    }
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Datagrams {
    pub fn new(routes: Arc<Routes>, init: Pid) -> Result<Self, Errno> {
        let (flows, flow_keys, ports) = Default::default();
        Ok(Self {
            events: epoll::create(CreateFlags::CLOEXEC)?,
            sockets: Held::new(init),
            flows,
            flow_keys,
            last_key: FLOW,
            ports,
            routes,
        })
    }

    pub fn has(&mut self, inode: u64) -> bool {
        self.get(inode).is_ok()
    }

    pub fn get(&mut self, inode: u64) -> Result<&mut StandIn, Errno> {
        self.sockets.get(inode).ok_or(Errno::BADF)
    }

    pub fn create(&mut self, caller: &Caller<'_>, wanted: &Wanted) -> Reply {
        self.sockets.make_room()?;
        let (theirs, ours) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, wanted.own_flags(), None)?;
        let inode = rustix::fs::fstat(&theirs)?.st_ino;
        epoll::add(&self.events, &ours, EventData::new_u64(inode), EventFlags::IN | EventFlags::RDHUP)?;
        // At any other number, only `connect`, `send` and `recv` work, which is all that a resolver needs.
        let free =
            STAND_INS.rev().find(|fd| rustix::fs::lstat(caller.entry(format_args!("fd/{fd}"))).is_err());
        let give = |at| caller.give(&theirs, at, wanted.closes_on_exec());
        let fd = give(free).or_else(|_| give(None))?;
        let (own, peer, sources, options) = Default::default();
        let socket = StandIn {
            theirs,
            ours,
            ipv6: wanted.family == AddressFamily::INET6,
            own,
            peer,
            sources,
            options,
        };
        self.sockets.add(inode, socket, (caller.call.thread, fd));
        returns(fd as usize)
    }

    pub fn reply(&mut self, name: &str, caller: &Caller<'_>, inode: u64) -> Reply {
        let socket = self.get(inode)?;
        let ipv6 = socket.ipv6;
        match name {
            "connect" => {
                let peer = Some(Address::of(caller)?)
                    .filter(|to| *to != Address::Unspecified)
                    .map(|to| to.target(ipv6))
                    .transpose()?;
                self.drain(inode);
                self.own_address(inode, None)?;
                self.get(inode).map(|socket| socket.peer = peer).and(DONE)
            }
            "bind" if socket.own.is_none() => {
                self.own_address(inode, Some(Address::of(caller)?.ip(ipv6)?)).and(DONE)
            }
            "bind" => Err(Errno::INVAL),
            "getsockname" => Address::Ip(socket.seen_by(socket.peer)).tell(caller, ipv6),
            "getpeername" => Address::Ip(socket.peer.ok_or(Errno::NOTCONN)?).tell(caller, ipv6),
            "getsockopt" | "setsockopt" => option(name == "setsockopt", caller, socket),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// Binds a socket that is not yet bound.
    fn own_address(&mut self, inode: u64, asked: Option<SocketAddr>) -> Result<(), Errno> {
        let shares = |socket: &StandIn| socket.is_set(REUSE_ADDRESS) || socket.is_set(REUSE_PORT);
        let socket = self.get(inode)?;
        if socket.own.is_some() {
            return Ok(());
        }
        let wanted = Binding {
            address: asked.unwrap_or((any(socket.ipv6), 0).into()),
            v6_only: socket.is_set(V6_ONLY),
        };
        let shared = shares(socket) && wanted.address.port() != 0;
        let is_taken = |sockets: &Held<StandIn>, wanted| {
            sockets.iter().any(|(_, other)| {
                other.own.is_some_and(|own| own.overlaps(wanted)) && !(shared && shares(other))
            })
        };
        if wanted.address.port() != 0
            && self.sockets.iter().any(|(_, other)| other.own.is_some_and(|own| own.overlaps(wanted)))
        {
            self.sockets.sweep();
        }
        let own = self.ports.bind(wanted, |wanted| is_taken(&self.sockets, wanted))?;
        self.get(inode).map(|socket| socket.own = Some(own))
    }

    /// Carries on what the sandbox wrote to the socket with no call that the broker sees.
    pub fn drain(&mut self, inode: u64) {
        let mut buffer = vec![0; MAX_DATAGRAM];
        for _ in 0..AT_ONCE {
            let Ok(socket) = self.get(inode) else { return };
            let Ok((length, _)) = net::recv(&socket.ours, buffer.as_mut_slice(), RecvFlags::DONTWAIT) else {
                return;
            };
            // That is also what a socket that was shut down reads as.
            let Some(bytes @ [_, ..]) = buffer.get(..length) else { return };
            let _ = socket.peer.map(|peer| self.send(inode, peer, bytes));
        }
    }

    pub fn send(&mut self, inode: u64, to: SocketAddr, bytes: &[u8]) -> Result<(), Errno> {
        self.own_address(inode, None)?;
        let is_lookup = to.port() == 53 && is_inside(to.ip());
        if is_lookup || self.routes.leads_out(Protocol::Udp, to) {
            let flow = self.flow(inode, to, is_lookup)?;
            flow.used = Instant::now();
            let _ = flow.socket.send(bytes);
            return Ok(());
        }
        let from = self.get(inode)?.seen_by(Some(to));
        let takes = |(_, socket): &(u64, &StandIn)| {
            socket.own.is_some_and(|own| own.takes(to)) && socket.peer.is_none_or(|peer| peer == from)
        };
        let receiver = self.sockets.iter().find(takes).map(|(receiver, _)| receiver);
        receiver
            .and_then(|receiver| self.sockets.get(receiver))
            .into_iter()
            .for_each(|socket| socket.deliver(from, bytes));
        Ok(())
    }

    fn flow(&mut self, owner: u64, target: SocketAddr, is_lookup: bool) -> Result<&mut Flow, Errno> {
        if !self.flow_keys.contains_key(&(owner, target)) {
            let oldest =
                self.flows.values().map(|flow| flow.used).min().filter(|_| self.flows.len() >= MAX_FLOWS);
            let is_over = |_: &u64, flow: &mut Flow| {
                Some(flow.used) == oldest
                    || (self.sockets.get(flow.owner).is_none() && flow.used.elapsed() > LINGER)
            };
            for (_, flow) in self.flows.extract_if(is_over) {
                self.flow_keys.remove(&(flow.owner, flow.target));
                self.routes.close_flow(flow.socket);
            }
            let socket = self.routes.open_flow((!is_lookup).then_some(target)).map_err(errno)?;
            self.last_key += 1;
            self.flow_keys.insert((owner, target), self.last_key);
            let flow = self.flows.entry(self.last_key).or_insert(Flow {
                socket,
                owner,
                target,
                used: Instant::now(),
            });
            epoll::add(&self.events, &flow.socket, EventData::new_u64(self.last_key), EventFlags::IN)?;
        }
        self.flow_keys.get(&(owner, target)).and_then(|key| self.flows.get_mut(key)).ok_or(Errno::NOBUFS)
    }

    pub fn pump(&mut self) {
        let (mut events, mut buffer) = (Vec::<Event>::with_capacity(AT_ONCE), vec![0; MAX_DATAGRAM]);
        let _ = epoll::wait(
            &self.events,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        for Event { flags, data, .. } in events {
            let Some(flow) = self.flows.get(&data.u64()) else {
                self.drain(data.u64());
                let shut_down = self.sockets.get(data.u64()).filter(|_| flags.contains(EventFlags::RDHUP));
                let _ = shut_down.map(|socket| epoll::delete(&self.events, &socket.ours));
                continue;
            };
            for _ in 0..AT_ONCE {
                let Some(bytes) = flow.socket.recv(&mut buffer).ok().and_then(|length| buffer.get(..length))
                else {
                    break;
                };
                self.sockets
                    .get(flow.owner)
                    .into_iter()
                    .for_each(|socket| socket.deliver(flow.target, bytes));
            }
        }
    }
}

/// Timeouts and buffer sizes are the pair's own. The options of IP are remembered, and do nothing.
fn option(sets: bool, caller: &Caller<'_>, socket: &mut StandIn) -> Reply {
    let (option, family) = (
        (caller.int(1), caller.int(2)),
        if socket.ipv6 { AddressFamily::INET6 } else { AddressFamily::INET },
    );
    let value = match option {
        (SOCKET_LEVEL, 3) if !sets => SocketType::DGRAM.as_raw().cast_signed(),
        (SOCKET_LEVEL, 38) if !sets => UDP,
        (SOCKET_LEVEL, 39) if !sets => family.as_raw().into(),
        (SOCKET_LEVEL, _) if ![REUSE_ADDRESS, REUSE_PORT].contains(&option) => return GO_ON,
        (SOCKET_LEVEL | 0 | 41, 0..256) if sets => {
            let given = caller.read(caller.word(3), (caller.word(4) as u32).min(4) as usize)?;
            socket
                .options
                .insert(option, given.iter().rev().fold(0, |value, byte| value << 8 | i32::from(*byte)));
            return DONE;
        }
        (SOCKET_LEVEL | 0 | 41, _) => socket.options.get(&option).copied().unwrap_or(0),
        _ => return Err(Errno::NOPROTOOPT),
    };
    caller.write_sized(caller.word(3), caller.word(4), &value.to_ne_bytes()).and(DONE)
}
