//! The nftables rules that send the sandbox's connections to the gateway, and the
//! connection-tracking query that says where a datagram was going.
//!
//! These rules only provide the way out. Without them nothing leaves: the namespace
//! has no interface but loopback.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aee_plan::{Ports, Protocol};
use ipnet::IpNet;

use super::netlink::{self, APPEND, CREATE, attribute, family, find, message, nested, octets};

const NFTABLES: u16 = 10;
const CONNTRACK: u16 = 1;
const INET: [u8; 4] = [1, 0, 0, 0];
const TABLE_AND_CHAIN: &[u8] = b"aee\0";
const REGISTER: u32 = 1;
/// The most messages in one transaction, which must fit the socket's buffer.
const MESSAGES_PER_BATCH: usize = 128;

/// An nftables rule, as its encoded expressions: first the matches, then the action.
#[derive(Default)]
pub struct Rule(Vec<Vec<u8>>);

impl Rule {
    pub fn marked(self, mark: u32) -> Self {
        self.meta(3).compare(0, &mark.to_ne_bytes())
    }

    pub fn to(self, block: IpNet) -> Self {
        let rule = self.meta(15).compare(0, &[family(block.addr())]);
        if block.prefix_len() == 0 {
            return rule;
        }
        let (offset, length) = if block.addr().is_ipv4() { (16, 4) } else { (24, 16) };
        rule.payload(1, offset, length).between(&octets(block.network()), &octets(block.broadcast()))
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.meta(16).compare(0, &[protocol_number(protocol)])
    }

    pub fn ports(self, Ports(first, last): Ports) -> Self {
        self.payload(2, 2, 2).between(&first.to_be_bytes(), &last.to_be_bytes())
    }

    pub fn accept(self) -> Self {
        self.expression("immediate", &[u32_attribute(1, 0), nested(2, &[nested(2, &[u32_attribute(1, 1)])])])
    }

    pub fn redirect(self, port: u16) -> Self {
        self.expression("immediate", &[u32_attribute(1, REGISTER), data_attribute(2, &port.to_be_bytes())])
            .expression("redir", &[u32_attribute(1, REGISTER)])
    }

    /// Keys: 3 the mark, 15 the address family, 16 the transport protocol.
    fn meta(self, key: u32) -> Self {
        self.expression("meta", &[u32_attribute(1, REGISTER), u32_attribute(2, key)])
    }

    /// Headers: 1 network, 2 transport.
    fn payload(self, header: u32, offset: u32, length: u32) -> Self {
        self.expression(
            "payload",
            &[
                u32_attribute(1, REGISTER),
                u32_attribute(2, header),
                u32_attribute(3, offset),
                u32_attribute(4, length),
            ],
        )
    }

    fn between(self, first: &[u8], last: &[u8]) -> Self {
        self.compare(5, first).compare(3, last)
    }

    /// Operators: 0 `==`, 3 `<=`, 5 `>=`.
    fn compare(self, operator: u32, value: &[u8]) -> Self {
        self.expression(
            "cmp",
            &[u32_attribute(1, REGISTER), u32_attribute(2, operator), data_attribute(3, value)],
        )
    }

    fn expression(mut self, name: &str, fields: &[Vec<u8>]) -> Self {
        self.0.push(nested(1, &[attribute(1, format!("{name}\0").as_bytes()), nested(2, fields)]));
        self
    }
}

fn u32_attribute(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn data_attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn protocol_number(protocol: Protocol) -> u8 {
    if protocol == Protocol::Tcp { 6 } else { 17 }
}

/// Installs `rules` in a NAT chain on outgoing packets. Returns the socket, for `original_udp_target`.
pub fn install(rules: &[Rule]) -> io::Result<OwnedFd> {
    let socket = netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    let output_hook = nested(4, &[u32_attribute(1, 3), u32_attribute(2, (-100i32).cast_unsigned())]);
    let table = create_message(0, 0, &[attribute(1, TABLE_AND_CHAIN)]);
    let chain = create_message(
        3,
        0,
        &[attribute(1, TABLE_AND_CHAIN), attribute(3, TABLE_AND_CHAIN), output_hook, attribute(7, b"nat\0")],
    );
    commit(socket.as_fd(), vec![table, chain], rules).map(|()| socket)
}

/// Replaces the rules of the chain that `install` made.
pub fn replace(socket: BorrowedFd<'_>, rules: &[Rule]) -> io::Result<()> {
    let flush = message(
        NFTABLES << 8 | 8,
        0,
        &[&INET, &attribute(1, TABLE_AND_CHAIN), &attribute(2, TABLE_AND_CHAIN)],
    );
    commit(socket, vec![flush], rules)
}

fn create_message(object: u16, flags: u16, fields: &[Vec<u8>]) -> Vec<u8> {
    message(NFTABLES << 8 | object, CREATE | flags, &[&INET, &fields.concat()])
}

/// Sends `messages`, and then one more to append each rule, in as many transactions as they need.
fn commit(socket: BorrowedFd<'_>, mut messages: Vec<Vec<u8>>, rules: &[Rule]) -> io::Result<()> {
    messages.extend(rules.iter().map(|rule| {
        create_message(
            6,
            APPEND,
            &[attribute(1, TABLE_AND_CHAIN), attribute(2, TABLE_AND_CHAIN), nested(4, &rule.0)],
        )
    }));
    let [begin, end] = [0x10, 0x11].map(|kind| message(kind, 0, &[&[0, 0], &NFTABLES.to_be_bytes()]));
    let send = |batch: &[Vec<u8>]| {
        netlink::exchange(socket, &[&begin[..], &batch.concat(), &end].concat()).map(drop)
    };
    messages.chunks(MESSAGES_PER_BATCH).try_for_each(send)
}

/// Asks conntrack for the original destination of the datagram that came to `gateway` from `peer`. UDP has no
/// `SO_ORIGINAL_DST`.
pub fn original_udp_target(
    netfilter: BorrowedFd<'_>,
    gateway: SocketAddr,
    peer: SocketAddr,
) -> io::Result<SocketAddr> {
    let (source, target) = if peer.is_ipv4() { (1, 2) } else { (3, 4) };
    let addresses =
        nested(1, &[attribute(source, &octets(gateway.ip())), attribute(target, &octets(peer.ip()))]);
    let port = |kind, address: SocketAddr| attribute(kind, &address.port().to_be_bytes());
    let ports =
        nested(2, &[attribute(1, &[protocol_number(Protocol::Udp)]), port(2, gateway), port(3, peer)]);
    let reply_tuple = nested(2, &[addresses, ports]);
    let answer = netlink::exchange(
        netfilter,
        &message(CONNTRACK << 8 | 1, 0, &[&[family(peer.ip()), 0, 0, 0], &reply_tuple]),
    )?;
    let read = || {
        let original = find(answer.get(4..)?, 1)?;
        let bytes = find(find(original, 1)?, target)?;
        let address = <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
        Some(SocketAddr::new(address.ok()?, u16::from_be_bytes(*find(find(original, 2)?, 3)?.first_chunk()?)))
    };
    read().ok_or_else(|| io::ErrorKind::InvalidData.into())
}
