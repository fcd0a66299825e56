//! What the broker and the gateway share: where each connection was going, and where the sandbox's servers
//! are.
//!
//! The gateway's sockets are on the host's loopback. It serves only the peers that are listed here.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use aee_plan::{Ports, Protocol};
use ipnet::IpNet;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::address::{Address, in_family, is_inside, port_of};
use super::listeners::{Listeners, mark_as_own};
use crate::lock;

/// Longer than the kernel tries to connect.
const ACCEPT_TIME: Duration = Duration::from_secs(150);
const BACKLOG: i32 = 4096;

/// Maps the sandbox's connections to their destinations, and its addresses to its servers.
pub struct Routes {
    tcp: SocketAddr,
    udp: SocketAddr,
    dns: SocketAddr,
    state: Mutex<RouteTable>,
    listeners: Mutex<Listeners>,
}

#[derive(Default)]
struct RouteTable {
    /// The parts of the host's loopback that rules open, which lead to the gateway.
    host_loopback: Vec<(Protocol, IpNet, Ports)>,
    /// The destination of each TCP connection that the gateway has not accepted yet, by its source port.
    connections: HashMap<u16, (SocketAddr, Instant)>,
    /// The destination of each UDP flow, by its source port.
    flows: HashMap<u16, SocketAddr>,
    /// The connection that is being made. The gateway may accept it before `connect` has returned.
    connecting: Option<(Arc<OwnedFd>, SocketAddr)>,
}

impl Routes {
    /// Binds the gateway's sockets, and returns them too: for TCP, for UDP, and for DNS.
    pub fn open(
        host_loopback: Vec<(Protocol, IpNet, Ports)>,
    ) -> io::Result<(Self, (TcpListener, UdpSocket, UdpSocket))> {
        let anywhere = (Ipv4Addr::LOCALHOST, 0);
        let tcp = TcpListener::bind(anywhere)?;
        let udp = UdpSocket::bind(anywhere)?;
        let dns = UdpSocket::bind(anywhere)?;
        rustix::net::listen(&tcp, BACKLOG)?;
        let state = Mutex::new(RouteTable { host_loopback, ..RouteTable::default() });
        let listeners = Mutex::new(Listeners::new()?);
        let routes =
            Self { tcp: tcp.local_addr()?, udp: udp.local_addr()?, dns: dns.local_addr()?, state, listeners };
        Ok((routes, (tcp, udp, dns)))
    }

    /// Changes which parts of loopback lead to the gateway.
    pub fn open_loopback(&self, host_loopback: Vec<(Protocol, IpNet, Ports)>) {
        lock(&self.state).host_loopback = host_loopback;
    }

    /// Returns where the connection or flow from `peer` was going. A connection's entry is used up by this.
    pub fn target(&self, protocol: Protocol, peer: SocketAddr) -> Option<SocketAddr> {
        let mut state = lock(&self.state);
        let port = Some(peer.port()).filter(|_| peer.ip() == self.tcp.ip())?;
        if protocol == Protocol::Udp {
            return state.flows.get(&port).copied();
        }
        let early =
            state.connecting.take_if(|(socket, _)| port_of(&**socket) == Ok(port)).map(|(_, target)| target);
        early.or_else(|| {
            state
                .connections
                .remove(&port)
                .filter(|(_, made)| made.elapsed() < ACCEPT_TIME)
                .map(|(target, _)| target)
        })
    }

    /// Returns a socket that the sandbox's server at `address` will answer, and where to connect it.
    pub fn way_in(&self, address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
        let real = self.listeners().real(&Address::Ip(address)).ok_or(Errno::CONNREFUSED)?.ip(true)?;
        let family = if real.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket =
            socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        mark_as_own(&socket, real.is_ipv6())?;
        Ok((socket, real))
    }

    pub(super) fn listeners(&self) -> MutexGuard<'_, Listeners> {
        lock(&self.listeners)
    }

    /// Returns whether traffic to `target` goes to the gateway.
    pub(super) fn leads_out(&self, protocol: Protocol, target: SocketAddr) -> bool {
        let opens = |(kind, block, ports): &(Protocol, IpNet, Ports)| {
            *kind == protocol && block.contains(&target.ip()) && (ports.0..=ports.1).contains(&target.port())
        };
        !is_inside(target.ip()) || lock(&self.state).host_loopback.iter().any(opens)
    }

    /// Connects the sandbox's socket to the gateway.
    pub(super) fn connect(&self, socket: &Arc<OwnedFd>, ipv6: bool, target: SocketAddr) -> Result<(), Errno> {
        if ipv6 && sockopt::ipv6_v6only(&**socket)? {
            sockopt::set_ipv6_v6only(&**socket, false)?;
        }
        lock(&self.state).connecting = Some((Arc::clone(socket), target));
        let connected = rustix::net::connect(&**socket, &in_family(self.tcp, ipv6));
        let RouteTable { connections, connecting, .. } = &mut *lock(&self.state);
        if connecting.take().is_some() && matches!(connected, Ok(()) | Err(Errno::INPROGRESS)) {
            connections.insert(port_of(&**socket)?, (target, Instant::now()));
        }
        connected
    }

    /// Opens a socket to the gateway, for one UDP flow. Without a target it leads to the resolver.
    pub(super) fn open_flow(&self, target: Option<SocketAddr>) -> io::Result<UdpSocket> {
        let socket = UdpSocket::bind((self.udp.ip(), 0))?;
        socket.connect(if target.is_some() { self.udp } else { self.dns })?;
        socket.set_nonblocking(true)?;
        let port = port_of(&socket)?;
        lock(&self.state).flows.extend(target.map(|target| (port, target)));
        Ok(socket)
    }

    pub(super) fn close_flow(&self, socket: UdpSocket) {
        let _ = port_of(&socket).map(|port| lock(&self.state).flows.remove(&port));
    }
}
