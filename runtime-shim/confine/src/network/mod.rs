//! The sandbox's network: loopback, and sockets on it that the gateway holds from outside.
//!
//! Every address is routed to loopback, and whatever is not meant for the sandbox
//! itself is redirected to the gateway. One listener serves every port, so the
//! sandbox's own servers can bind any of them.

mod netfilter;
mod netlink;
mod uapi;

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aee_plan::{LOCALHOST, Ports, Protocol, RESOLVER};
use ipnet::IpNet;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use self::netfilter::Rule;
pub use self::netfilter::original_udp_target;
use self::netlink::{attribute, family, message, octets};
use self::uapi::*;
use crate::{Channel, Context, Failure, GatewaySocket};

/// The sandbox's addresses besides loopback. It needs them because resolvers skip an address family that has
/// none. The first one serves DNS.
pub const OWN_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(RESOLVER), IpAddr::V6(Ipv6Addr::new(0xfd61, 0x6565, 0, 0, 0, 0, 0, 1))];

const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
const DNS_PORT: u16 = 53;
const LISTEN_BACKLOG: i32 = 4096;
/// The socket mark of the gateway's own connections into the sandbox, which are not redirected. The command
/// cannot set it, since that takes a capability.
const INWARD_MARK: u32 = 1;

/// Brings the loopback interface up. Returns whether the kernel has IPv6.
pub(crate) fn raise_loopback() -> io::Result<bool> {
    let up = IFF_UP.to_ne_bytes();
    // The body is an `ifinfomsg`: family and type, index, flags, and the mask of flags to change.
    netlink::exchange(
        netlink::open(None)?,
        &message(RTM_NEWLINK, NLM_F_ACK, &[&[0; 4], &LOOPBACK_INDEX, &up, &up]),
    )?;
    // This lets servers inside use ports below 1024. A container may refuse it, which only keeps those ports
    // closed.
    let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    Ok(UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok())
}

/// Opens the gateway's sockets, and installs the routes and nftables rules that lead to them.
pub(crate) fn open_gateway(
    host_loopback: &[(Protocol, IpNet, Ports)],
    ipv6: bool,
) -> Result<Vec<(GatewaySocket, OwnedFd)>, Failure> {
    let families: Vec<_> = LOCALHOST.into_iter().zip(OWN_ADDRESSES).take(1 + usize::from(ipv6)).collect();
    let mut sockets = Vec::new();
    let mut gateways = Vec::new();
    for &(loopback, _) in &families {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let (socket, port) = bind(protocol, (loopback, 0).into()).step("open the gateway's sockets")?;
            sockets.push((GatewaySocket::Listener(protocol), socket));
            gateways.push((protocol, SocketAddr::new(loopback, port)));
        }
    }
    let netfilter = netfilter::install(&rules(host_loopback, &gateways));
    sockets.push((GatewaySocket::Netfilter, netfilter.step("redirect connections with nftables")?));
    let routes = netlink::open(None).step("add routes")?;
    for &(_, own_address) in &families {
        route_everything(&routes, own_address).step("add routes")?;
    }
    let [resolver, _] = OWN_ADDRESSES;
    sockets.push((
        GatewaySocket::Dns,
        bind(Protocol::Udp, (resolver, DNS_PORT).into()).step("open the resolver's socket")?.0,
    ));
    Ok(sockets)
}

/// Changes which parts of loopback lead to the gateway, whose sockets are at `gateways`.
pub fn redirect_loopback(
    netfilter: BorrowedFd<'_>,
    host_loopback: &[(Protocol, IpNet, Ports)],
    gateways: &[(Protocol, SocketAddr)],
) -> io::Result<()> {
    netfilter::replace(netfilter, &rules(host_loopback, gateways))
}

/// Returns the nftables rules in order. The first that matches a packet decides.
fn rules(host_loopback: &[(Protocol, IpNet, Ports)], gateways: &[(Protocol, SocketAddr)]) -> Vec<Rule> {
    let mut rules = vec![Rule::default().marked(INWARD_MARK).accept()];
    for (loopback, own_address) in LOCALHOST.into_iter().zip(OWN_ADDRESSES) {
        let mut outward = Vec::new();
        for &(protocol, gateway) in gateways.iter().filter(|(_, gateway)| gateway.ip() == loopback) {
            let opened = host_loopback.iter().filter(|(kind, block, _)| {
                *kind == protocol && block.addr().is_ipv4() == own_address.is_ipv4()
            });
            rules.extend(opened.map(|(_, block, ports)| {
                Rule::default().to(*block).protocol(protocol).ports(*ports).redirect(gateway.port())
            }));
            outward
                .push(Rule::default().to(block(own_address, 0)).protocol(protocol).redirect(gateway.port()));
        }
        let inside = [block(loopback, if own_address.is_ipv4() { 8 } else { 128 }), own_address.into()];
        rules.extend(inside.map(|block| Rule::default().to(block).accept()).into_iter().chain(outward));
    }
    rules
}

fn block(address: IpAddr, prefix: u8) -> IpNet {
    IpNet::new_assert(address, prefix).trunc()
}

fn bind(protocol: Protocol, address: SocketAddr) -> io::Result<(OwnedFd, u16)> {
    if protocol == Protocol::Udp {
        return UdpSocket::bind(address)
            .and_then(|socket| Ok((socket.local_addr()?.port(), socket)))
            .map(|(port, socket)| (socket.into(), port));
    }
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, LISTEN_BACKLOG)?;
    let port = listener.local_addr()?.port();
    Ok((listener.into(), port))
}

/// Gives loopback the address `own_address`, and makes every address of its family local.
fn route_everything(socket: &OwnedFd, own_address: IpAddr) -> io::Result<()> {
    let prefix = IpNet::from(own_address).prefix_len();
    // The body is an `ifaddrmsg` (family, prefix length, flags, scope and index), then the address.
    let address = message(
        RTM_NEWADDR,
        NLM_F_CREATE,
        &[
            &[family(own_address), prefix, IFA_F_NODAD, 0],
            &LOOPBACK_INDEX,
            &attribute(IFA_LOCAL, &octets(own_address)),
        ],
    );
    // This is an `rtmsg` whose prefix length is 0, so the route covers every address.
    let header =
        [family(own_address), 0, 0, 0, RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, 0, 0, 0, 0];
    // IPv4 would otherwise use each connection's target as its source.
    let source =
        if own_address.is_ipv4() { attribute(RTA_PREFSRC, &octets(own_address)) } else { Vec::new() };
    let route =
        message(RTM_NEWROUTE, NLM_F_CREATE, &[&header, &attribute(RTA_OIF, &LOOPBACK_INDEX), &source]);
    netlink::exchange(socket, &[address, route].concat()).map(drop)
}

/// Answers one request on [`crate::SandboxHandle::sockets`]. If the socket cannot be made, the answer carries
/// none.
pub(crate) fn serve_socket(channel: &Channel) -> io::Result<()> {
    let (ipv6, _): (bool, _) = channel.receive()?;
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
    .ok();
    let socket =
        socket.as_ref().map(AsFd::as_fd).filter(|socket| aee_sys::mark_socket(*socket, INWARD_MARK).is_ok());
    channel.send(&(), socket.as_slice())
}
