//! Carries a UDP datagram to the gateway, or from one twin to another.
//!
//! Between twins it really crosses the host's loopback, so the kernel checks it and describes it to the
//! receiver.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use aee_plan::Protocol;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::super::address::{Address, Binding, MAX_ADDRESS_BYTES, any, is_inside, on_the_host, port_of};
use super::super::held::HeldSockets;
use super::super::socket_options::{
    IP_TOS, IP_TTL, IPV6_DONTFRAG, IPV6_HOPLIMIT, IPV6_TCLASS, IPV6_V6ONLY, SO_REUSEADDR, SO_REUSEPORT,
};
use super::control::{self, ControlWriter};
use super::stand_in::{Datagram, StandIn};
use super::{BATCH_SIZE, Datagrams, FLOW_KEY_BIT};
use crate::errno;

const MAX_DATAGRAM_BYTES: usize = 65_535;
const MAX_CONTROL_BYTES: usize = 512;
const MAX_FLOWS: usize = 2048;
const MAX_SENDERS: usize = 8192;
/// How long a flow outlives its socket, so that the gateway can still ask where it was going.
const LINGER: Duration = Duration::from_secs(5);
const DNS_PORT: u16 = 53;
/// The control messages that a twin passes on. Others can choose an interface or a route.
const HARMLESS_CONTROL_MESSAGES: [(i32, i32); 5] =
    [IP_TOS, IP_TTL, IPV6_HOPLIMIT, IPV6_DONTFRAG, IPV6_TCLASS];

/// The sockets that lead to the gateway: one for each stand-in and target.
#[derive(Default)]
pub struct Flows {
    by_key: HashMap<u64, Flow>,
    keys: HashMap<(u64, SocketAddr), u64>,
    count: u64,
}

struct Flow {
    socket: UdpSocket,
    owner: u64,
    target: SocketAddr,
    used: Instant,
}

impl StandIn {
    fn binding(&self) -> Option<Binding> {
        let address = self.own.as_ref()?.ip(true).ok()?;
        Some(Binding { address, v6_only: self.is_set(IPV6_V6ONLY) })
    }

    fn shares_its_port(&self) -> bool {
        self.is_set(SO_REUSEADDR) || self.is_set(SO_REUSEPORT)
    }

    fn accepts_from(&self, from: SocketAddr) -> bool {
        self.peer.as_ref().is_none_or(|peer| peer.address == Address::Ip(from))
    }
}

impl Datagrams {
    /// Binds the stand-in to `asked`, or to any free port. It does nothing to a socket that is bound already.
    pub(super) fn bind_to_port(&mut self, inode: u64, asked: Option<SocketAddr>) -> Result<(), Errno> {
        let socket = self.get(inode)?;
        if socket.own.is_some() {
            return Ok(());
        }
        let anywhere = SocketAddr::new(any(socket.is_ipv6()), 0);
        let wanted = Binding { address: asked.unwrap_or(anywhere), v6_only: socket.is_set(IPV6_V6ONLY) };
        let shares = socket.shares_its_port() && wanted.address.port() != 0;
        let is_taken = |sockets: &HeldSockets<StandIn>, wanted| {
            let overlaps = |other: &StandIn| other.binding().is_some_and(|own| own.overlaps(wanted));
            sockets.iter().any(|(_, other)| overlaps(other) && !(shares && other.shares_its_port()))
        };
        if is_taken(&self.sockets, wanted) {
            self.sockets.sweep();
        }
        let own = self.ports.bind(wanted, |wanted| is_taken(&self.sockets, wanted))?;
        let socket = self.get(inode)?;
        rustix::net::bind(&*socket.twin, &anywhere)?;
        socket.own = Some(Address::Ip(own.address));
        Ok(())
    }

    pub(super) fn send_udp(&mut self, inode: u64, to: SocketAddr, datagram: &Datagram) -> Result<(), Errno> {
        if to.port() == 0 {
            return Err(Errno::INVAL);
        }
        self.bind_to_port(inode, None)?;
        let mut control = ControlWriter::with_room(usize::MAX);
        for message in control::parse(&datagram.control)?
            .into_iter()
            .filter(|(kind, _)| HARMLESS_CONTROL_MESSAGES.contains(kind))
        {
            control.push(message);
        }
        let from = self.get(inode)?.name_toward(Some(&Address::Ip(to))).ip(true)?;
        let leads_out = self.routes.leads_out(Protocol::Udp, to);
        let receiver = if leads_out { None } else { self.receiver(from, to) };
        let is_lookup = to.port() == DNS_PORT && is_inside(to.ip()) && receiver.is_none();
        if is_lookup || leads_out {
            let flow = self.flow(inode, to, is_lookup)?;
            flow.used = Instant::now();
            let is_too_long = flow.socket.send(&datagram.bytes).map_err(errno) == Err(Errno::MSGSIZE);
            return if is_too_long { Err(Errno::MSGSIZE) } else { Ok(()) };
        }
        // With no receiver it goes to the sender's own twin, which drops it, so that the kernel still checks
        // it.
        let own_port = port_of(&*self.get(inode)?.twin)?;
        let real_port = port_of(&*self.get(receiver.unwrap_or(inode))?.twin)?;
        let senders = &mut self.get(receiver.unwrap_or(inode))?.senders;
        if senders.len() >= MAX_SENDERS {
            senders.clear();
        }
        match receiver {
            Some(_) => senders.insert(own_port, from),
            None => senders.remove(&own_port),
        };
        let socket = self.get(inode)?;
        let real = SocketAddr::new(on_the_host(to.ip()), real_port);
        let address = Address::Ip(real).bytes(socket.is_ipv6());
        let flags = SendFlags::MORE | SendFlags::OOB;
        let message = (&address[..], &datagram.bytes[..], &control.bytes[..]);
        match aee_sys::send_with_control(socket.twin.as_fd(), message, datagram.flags & flags.bits() as i32)
            .map_err(errno)
        {
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno),
        }
        if receiver.is_none() && socket.peer.is_some() && socket.accepts_from(to) {
            // Only a datagram that was written without the broker comes with its sender. Its reply would be
            // read without the broker too, so that reader is not woken.
            socket.fail_later(Errno::CONNREFUSED, datagram.sender.is_none());
        }
        self.relay_from_twin(receiver.unwrap_or(inode));
        Ok(())
    }

    /// Chooses the receiver as the kernel does: a connected socket before any other, and one with an address
    /// before one without.
    fn receiver(&mut self, from: SocketAddr, to: SocketAddr) -> Option<u64> {
        self.sockets.find_open(|socket| {
            let own = socket.binding().filter(|own| own.takes(to) && socket.accepts_from(from))?;
            Some((socket.peer.is_some(), !own.address.ip().is_unspecified()))
        })
    }

    fn flow(&mut self, owner: u64, target: SocketAddr, is_lookup: bool) -> Result<&mut Flow, Errno> {
        let Flows { by_key, keys, count } = &mut self.flows;
        if !keys.contains_key(&(owner, target)) {
            let oldest = by_key.values().map(|flow| flow.used).min().filter(|_| by_key.len() >= MAX_FLOWS);
            let is_over = |_: &u64, flow: &mut Flow| {
                Some(flow.used) == oldest
                    || (self.sockets.get(flow.owner).is_none() && flow.used.elapsed() > LINGER)
            };
            for (_, flow) in by_key.extract_if(is_over) {
                keys.remove(&(flow.owner, flow.target));
                self.routes.close_flow(flow.socket);
            }
            let socket = self.routes.open_flow((!is_lookup).then_some(target)).map_err(errno)?;
            *count += 1;
            keys.insert((owner, target), FLOW_KEY_BIT | *count);
            let flow = by_key.entry(FLOW_KEY_BIT | *count).or_insert(Flow {
                socket,
                owner,
                target,
                used: Instant::now(),
            });
            epoll::add(
                &self.events,
                &flow.socket,
                EventData::new_u64(FLOW_KEY_BIT | *count),
                EventFlags::IN,
            )?;
        }
        keys.get(&(owner, target)).and_then(|key| by_key.get_mut(key)).ok_or(Errno::NOBUFS)
    }

    pub(super) fn relay_from_flow(&mut self, key: u64) {
        let Some(flow) = self.flows.by_key.get(&key) else { return };
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        for _ in 0..BATCH_SIZE {
            let Some(bytes) = flow.socket.recv(&mut buffer).ok().and_then(|length| buffer.get(..length))
            else {
                return;
            };
            if let Some(socket) =
                self.sockets.get(flow.owner).filter(|socket| socket.accepts_from(flow.target))
            {
                let _ = socket.deliver(
                    Address::Ip(flow.target),
                    &Datagram { bytes: bytes.to_vec(), ..Datagram::default() },
                );
            }
        }
    }
}

/// Passes on what other twins have sent to this socket's twin, and drops what the host's programs send there.
/// Returns whether none is left.
pub fn relay(socket: &mut StandIn) -> bool {
    let mut address = [0; MAX_ADDRESS_BYTES];
    let mut bytes = vec![0; MAX_DATAGRAM_BYTES];
    let mut control = [0; MAX_CONTROL_BYTES];
    for _ in 0..BATCH_SIZE {
        let Ok(lengths) =
            aee_sys::receive_with_control(socket.twin.as_fd(), (&mut address, &mut bytes, &mut control))
        else {
            return true;
        };
        let first = |buffer: &[u8], length| buffer.get(..length).unwrap_or_default().to_vec();
        let real = Address::parse(&first(&address, lengths.0)).and_then(|real| real.ip(true));
        if let Some(&from) = real.ok().and_then(|real| socket.senders.get(&real.port())) {
            let datagram = Datagram {
                bytes: first(&bytes, lengths.1),
                control: first(&control, lengths.2),
                ..Datagram::default()
            };
            let _ = socket.deliver(Address::Ip(from), &datagram);
        }
    }
    false
}
