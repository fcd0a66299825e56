//! Tracks the sandbox's own servers, which are all that it may connect to on this machine unless a rule says
//! more.
//!
//! A port or an abstract name that it asks for is only noted here. The socket really listens on one of
//! the kernel's choosing, so it neither collides with the host's servers nor poses as one.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, sockopt};

use super::SocketFile;
use super::address::{Address, Binding, in_family, on_the_host, port_of};
use super::open_sockets::OpenSockets;
use crate::errno;

/// The sandbox's servers answer only connections that come with this TTL, which the host's programs do not
/// use.
const OWN_TTL: u8 = 255;

/// The sandbox's listening sockets, each with the address that it asked for and its real one.
pub struct Listeners(OpenSockets<Listener>);

enum Listener {
    Port { bound: Binding, real: u16, shared: bool },
    Abstract { name: Vec<u8>, real: Vec<u8> },
    File { name: Address, file: (u64, u64) },
}

/// Gives a client's socket the TTL that the sandbox's servers demand.
pub fn mark_as_own(socket: &OwnedFd, ipv6: bool) -> Result<(), Errno> {
    sockopt::set_ip_ttl(socket, OWN_TTL.into())?;
    if ipv6 { sockopt::set_ipv6_unicast_hops(socket, Some(OWN_TTL)) } else { Ok(()) }
}

impl Listeners {
    pub fn new() -> Result<Self, Errno> {
        OpenSockets::new().map(Self)
    }

    /// Finds a listener that is still listening. The real address of one that has stopped may be anyone's by
    /// now.
    fn find<T>(&mut self, wanted: impl Fn(&Listener) -> Option<T>) -> Option<T> {
        self.0.entries.values().find_map(&wanted)?;
        self.0.drop_closed().and_then(|()| self.0.drop_hung_up()).ok()?;
        self.0.entries.values().find_map(wanted)
    }

    /// Returns the real address to connect to for `address`, if one of the sandbox's servers listens there.
    pub fn real(&mut self, address: &Address) -> Option<Address> {
        self.find(|listener| match (listener, address) {
            (Listener::Port { bound, real, .. }, Address::Ip(target)) if bound.takes(*target) => {
                Some(Address::Ip((on_the_host(target.ip()), *real).into()))
            }
            (Listener::Abstract { name, real }, Address::Abstract(wanted)) if name == wanted => {
                Some(Address::Abstract(real.clone()))
            }
            _ => None,
        })
    }

    /// Returns the path that the server at this file has bound, as the server spelt it.
    pub fn name_of(&mut self, wanted: &SocketFile) -> Option<Address> {
        self.find(|listener| match listener {
            Listener::File { name, file } if *file == wanted.id => Some(name.clone()),
            _ => None,
        })
    }

    pub fn collides(&mut self, socket: &OwnedFd, wanted: Binding) -> bool {
        let shares = sockopt::socket_reuseport(socket) == Ok(true);
        let collides = |listener: &Listener| match listener {
            Listener::Port { bound, shared, .. } if bound.overlaps(wanted) && !(*shared && shares) => {
                Some(())
            }
            _ => None,
        };
        self.find(collides).is_some()
    }

    pub fn has_socket(&self, inode: u64) -> bool {
        self.0.entries.contains_key(&inode)
    }

    /// Listens on a real port that stands for `bound`. `reserved` is the real port that the broker has bound
    /// the socket to, or 0.
    pub fn listen_on_port(
        &mut self,
        (socket, inode): (&OwnedFd, u64),
        (bound, ipv6): (Binding, bool),
        reserved: u16,
        backlog: i32,
    ) -> Result<(), Errno> {
        // A second thread can slip a real `bind` past the broker.
        if port_of(socket)? != reserved || self.collides(socket, bound) {
            return Err(Errno::ADDRINUSE);
        }
        aee_sys::demand_ttl(socket.as_fd(), ipv6, OWN_TTL).map_err(errno)?;
        if reserved == 0 {
            // Servers that share a port share the real one too, so that the kernel spreads the load over
            // them.
            let shared = self.find(|listener| match listener {
                Listener::Port { bound: own, real, .. } if *own == bound => Some(*real),
                _ => None,
            });
            // It fails if a `bind` has slipped past since.
            net::bind(
                socket,
                &in_family((on_the_host(bound.address.ip()), shared.unwrap_or(0)).into(), ipv6),
            )?;
        }
        net::listen(socket, backlog)?;
        let shared = sockopt::socket_reuseport(socket)?;
        self.0.add(socket, inode, Listener::Port { bound, real: port_of(socket)?, shared })
    }

    pub fn listen_on_name(
        &mut self,
        (socket, inode): (&OwnedFd, u64),
        name: Vec<u8>,
        backlog: i32,
    ) -> Result<(), Errno> {
        if self.real(&Address::Abstract(name.clone())).is_some() {
            return Err(Errno::ADDRINUSE);
        }
        let real = format!("aee-{}-{inode}", std::process::id()).into_bytes();
        net::bind(socket, &SocketAddrUnix::new_abstract_name(&real)?)?;
        net::listen(socket, backlog)?;
        self.0.add(socket, inode, Listener::Abstract { name, real })
    }

    pub fn listen_on_file(
        &mut self,
        (socket, inode): (&OwnedFd, u64),
        (name, file): (Address, &SocketFile),
        backlog: i32,
    ) -> Result<(), Errno> {
        net::listen(socket, backlog)?;
        self.0.add(socket, inode, Listener::File { name, file: file.id })
    }
}
