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

use super::netlink::{self, attribute, family, find, message, nested, octets};
use super::uapi::*;

/// The `nfgenmsg` header of each nftables message. The `inet` family covers IPv4 and IPv6.
const INET_HEADER: [u8; 4] = [NFPROTO_INET, 0, 0, 0];
const NFGENMSG_BYTES: usize = 4;
/// The offset and length of the destination in an IPv4, an IPv6, and a TCP or UDP header.
const IPV4_DESTINATION: (u32, u32) = (16, 4);
const IPV6_DESTINATION: (u32, u32) = (24, 16);
const DESTINATION_PORT: (u32, u32) = (2, 2);
/// The name of both our table and our chain.
const TABLE_AND_CHAIN: &[u8] = b"aee\0";

/// The most messages in one transaction, which must fit the socket's buffer.
const MESSAGES_PER_BATCH: usize = 128;

/// An nftables rule, as its encoded expressions: first the matches, then the action.
#[derive(Default)]
pub struct Rule(Vec<Vec<u8>>);

impl Rule {
    pub fn marked(self, mark: u32) -> Self {
        self.meta(NFT_META_MARK).compare(NFT_CMP_EQ, &mark.to_ne_bytes())
    }

    pub fn to(self, block: IpNet) -> Self {
        let rule = self.meta(NFT_META_NFPROTO).compare(NFT_CMP_EQ, &[family(block.addr())]);
        if block.prefix_len() == 0 {
            return rule;
        }
        let destination = if block.addr().is_ipv4() { IPV4_DESTINATION } else { IPV6_DESTINATION };
        rule.payload(NFT_PAYLOAD_NETWORK_HEADER, destination)
            .between(&octets(block.network()), &octets(block.broadcast()))
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.meta(NFT_META_L4PROTO).compare(NFT_CMP_EQ, &[protocol_number(protocol)])
    }

    pub fn ports(self, Ports(first, last): Ports) -> Self {
        self.payload(NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT)
            .between(&first.to_be_bytes(), &last.to_be_bytes())
    }

    pub fn accept(self) -> Self {
        self.expression(
            "immediate",
            &[
                u32_attribute(NFTA_IMMEDIATE_DREG, NFT_REG_VERDICT),
                nested(
                    NFTA_IMMEDIATE_DATA,
                    &[nested(NFTA_DATA_VERDICT, &[u32_attribute(NFTA_VERDICT_CODE, NF_ACCEPT)])],
                ),
            ],
        )
    }

    pub fn redirect(self, port: u16) -> Self {
        self.expression(
            "immediate",
            &[
                u32_attribute(NFTA_IMMEDIATE_DREG, NFT_REG_1),
                data_attribute(NFTA_IMMEDIATE_DATA, &port.to_be_bytes()),
            ],
        )
        .expression("redir", &[u32_attribute(NFTA_REDIR_REG_PROTO_MIN, NFT_REG_1)])
    }

    /// Loads a fact about the packet into the register.
    fn meta(self, key: u32) -> Self {
        self.expression(
            "meta",
            &[u32_attribute(NFTA_META_DREG, NFT_REG_1), u32_attribute(NFTA_META_KEY, key)],
        )
    }

    /// Loads bytes of one of the packet's headers into the register.
    fn payload(self, header: u32, (offset, length): (u32, u32)) -> Self {
        self.expression(
            "payload",
            &[
                u32_attribute(NFTA_PAYLOAD_DREG, NFT_REG_1),
                u32_attribute(NFTA_PAYLOAD_BASE, header),
                u32_attribute(NFTA_PAYLOAD_OFFSET, offset),
                u32_attribute(NFTA_PAYLOAD_LEN, length),
            ],
        )
    }

    fn between(self, first: &[u8], last: &[u8]) -> Self {
        self.compare(NFT_CMP_GTE, first).compare(NFT_CMP_LTE, last)
    }

    /// Ends the rule unless the register compares so with `value`.
    fn compare(self, operator: u32, value: &[u8]) -> Self {
        self.expression(
            "cmp",
            &[
                u32_attribute(NFTA_CMP_SREG, NFT_REG_1),
                u32_attribute(NFTA_CMP_OP, operator),
                data_attribute(NFTA_CMP_DATA, value),
            ],
        )
    }

    fn expression(mut self, name: &str, fields: &[Vec<u8>]) -> Self {
        self.0.push(nested(
            NFTA_LIST_ELEM,
            &[attribute(NFTA_EXPR_NAME, format!("{name}\0").as_bytes()), nested(NFTA_EXPR_DATA, fields)],
        ));
        self
    }
}

fn u32_attribute(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn data_attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(NFTA_DATA_VALUE, value)])
}

fn protocol_number(protocol: Protocol) -> u8 {
    if protocol == Protocol::Tcp { IPPROTO_TCP } else { IPPROTO_UDP }
}

/// Installs `rules` in a NAT chain on outgoing packets. Returns the socket, for `original_udp_target`.
pub fn install(rules: &[Rule]) -> io::Result<OwnedFd> {
    let socket = netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    let output_hook = nested(
        NFTA_CHAIN_HOOK,
        &[
            u32_attribute(NFTA_HOOK_HOOKNUM, NF_INET_LOCAL_OUT),
            u32_attribute(NFTA_HOOK_PRIORITY, NF_IP_PRI_NAT_DST.cast_unsigned()),
        ],
    );
    let table = create_message(NFT_MSG_NEWTABLE, 0, &[attribute(NFTA_TABLE_NAME, TABLE_AND_CHAIN)]);
    let chain = create_message(
        NFT_MSG_NEWCHAIN,
        0,
        &[
            attribute(NFTA_CHAIN_TABLE, TABLE_AND_CHAIN),
            attribute(NFTA_CHAIN_NAME, TABLE_AND_CHAIN),
            output_hook,
            attribute(NFTA_CHAIN_TYPE, b"nat\0"),
        ],
    );
    commit(socket.as_fd(), vec![table, chain], rules).map(|()| socket)
}

/// Replaces the rules of the chain that `install` made.
pub fn replace(socket: BorrowedFd<'_>, rules: &[Rule]) -> io::Result<()> {
    let flush = message(
        NFNL_SUBSYS_NFTABLES << 8 | NFT_MSG_DELRULE,
        0,
        &[
            &INET_HEADER,
            &attribute(NFTA_RULE_TABLE, TABLE_AND_CHAIN),
            &attribute(NFTA_RULE_CHAIN, TABLE_AND_CHAIN),
        ],
    );
    commit(socket, vec![flush], rules)
}

fn create_message(object: u16, flags: u16, fields: &[Vec<u8>]) -> Vec<u8> {
    message(NFNL_SUBSYS_NFTABLES << 8 | object, NLM_F_CREATE | flags, &[&INET_HEADER, &fields.concat()])
}

/// Sends `messages`, and then one more to append each rule, in as many transactions as they need.
fn commit(socket: BorrowedFd<'_>, mut messages: Vec<Vec<u8>>, rules: &[Rule]) -> io::Result<()> {
    messages.extend(rules.iter().map(|rule| {
        create_message(
            NFT_MSG_NEWRULE,
            NLM_F_APPEND,
            &[
                attribute(NFTA_RULE_TABLE, TABLE_AND_CHAIN),
                attribute(NFTA_RULE_CHAIN, TABLE_AND_CHAIN),
                nested(NFTA_RULE_EXPRESSIONS, &rule.0),
            ],
        )
    }));
    let [begin, end] = [NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END]
        .map(|kind| message(kind, 0, &[&[0, 0], &NFNL_SUBSYS_NFTABLES.to_be_bytes()]));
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
    let (source, target) =
        if peer.is_ipv4() { (CTA_IP_V4_SRC, CTA_IP_V4_DST) } else { (CTA_IP_V6_SRC, CTA_IP_V6_DST) };
    let addresses = nested(
        CTA_TUPLE_IP,
        &[attribute(source, &octets(gateway.ip())), attribute(target, &octets(peer.ip()))],
    );
    let port = |kind, address: SocketAddr| attribute(kind, &address.port().to_be_bytes());
    let ports = nested(
        CTA_TUPLE_PROTO,
        &[
            attribute(CTA_PROTO_NUM, &[protocol_number(Protocol::Udp)]),
            port(CTA_PROTO_SRC_PORT, gateway),
            port(CTA_PROTO_DST_PORT, peer),
        ],
    );
    let reply_tuple = nested(CTA_TUPLE_REPLY, &[addresses, ports]);
    let answer = netlink::exchange(
        netfilter,
        &message(
            NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET,
            0,
            &[&[family(peer.ip()), 0, 0, 0], &reply_tuple],
        ),
    )?;
    let read = || {
        let original = find(answer.get(NFGENMSG_BYTES..)?, CTA_TUPLE_ORIG)?;
        let bytes = find(find(original, CTA_TUPLE_IP)?, target)?;
        let address = <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
        Some(SocketAddr::new(
            address.ok()?,
            u16::from_be_bytes(*find(find(original, CTA_TUPLE_PROTO)?, CTA_PROTO_DST_PORT)?.first_chunk()?),
        ))
    };
    read().ok_or_else(|| io::ErrorKind::InvalidData.into())
}
