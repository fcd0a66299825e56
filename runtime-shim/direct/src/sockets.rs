//! Opens the gateway's sockets for direct mode. They are on the host's loopback, at ports that the kernel
//! picks.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use aee_plan::LOCALHOST;

use crate::SLOTS;

const LISTEN_BACKLOG: i32 = 4096;

/// The sockets to which the programs redirect what the gateway must see.
pub struct Sockets {
    pub dns: UdpSocket,
    /// One listener for IPv4, then one for IPv6 if the host has it.
    pub tcp: Vec<TcpListener>,
    /// [`SLOTS`] sockets for each of those address families.
    pub udp: Vec<UdpSocket>,
}

impl Sockets {
    /// Binds the sockets. Call it from inside the sandbox's cgroup, so that the programs keep everything else
    /// on the host away from them.
    pub fn bind() -> io::Result<Self> {
        let mut sockets =
            Self { dns: UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?, tcp: Vec::new(), udp: Vec::new() };
        let exists = |address: &IpAddr| address.is_ipv4() || UdpSocket::bind((*address, 0)).is_ok();
        for address in LOCALHOST.into_iter().filter(exists) {
            let listener = TcpListener::bind((address, 0))?;
            rustix::net::listen(&listener, LISTEN_BACKLOG)?;
            sockets.tcp.push(listener);
            for _ in 0..SLOTS {
                sockets.udp.push(UdpSocket::bind((address, 0))?);
            }
        }
        Ok(sockets)
    }
}

/// Returns the ports of these addresses in network byte order, padded with zeros.
pub(crate) fn ports<const N: usize>(mut bound: impl Iterator<Item = io::Result<SocketAddr>>) -> [u16; N] {
    std::array::from_fn(|_| bound.next().and_then(Result::ok).map_or(0, |address| address.port().to_be()))
}
