//! Just enough netlink to configure one network namespace: it encodes requests and reads their answers.
//!
//! It is written by hand, so that this crate needs no netlink dependency.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

use super::uapi::{AF_INET, AF_INET6, NLA_F_NESTED, NLA_HDRLEN, NLM_F_REQUEST, NLMSG_ERROR, NLMSG_HDRLEN};

const NLA_ALIGNTO: usize = 4;

/// Opens a netlink socket. `None` stands for `NETLINK_ROUTE`.
pub fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

/// Encodes a request: an `nlmsghdr`, followed by `parts`.
pub fn message(kind: u16, flags: u16, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = (NLMSG_HDRLEN + body.len()) as u32;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &(flags | NLM_F_REQUEST).to_ne_bytes(), &[0; 8], &body]
        .concat()
}

/// Encodes an `nlattr` with its value and padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes =
        [&(NLA_HDRLEN as u16 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(NLA_ALIGNTO), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

/// Returns the value of the first attribute of this kind.
pub fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    while let Some(&[a, b, c, d]) = attributes.first_chunk() {
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(NLA_HDRLEN..length)?;
        if u16::from_ne_bytes([c, d]) & !NLA_F_NESTED == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(NLA_ALIGNTO)..)?;
    }
    None
}

/// Sends requests, and returns the first error or else the body of the last answer that is not an
/// acknowledgement. The kernel handles a request before `send` returns, so its answers are already queued.
pub fn exchange(socket: impl AsFd, request: &[u8]) -> io::Result<Vec<u8>> {
    send(&socket, request, SendFlags::empty())?;
    let mut answer = Ok(Vec::new());
    let mut buffer = [0; 1024];
    loop {
        let length = match recv(&socket, &mut buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return answer,
            received => received?.0,
        };
        // These are `nlmsghdr.nlmsg_type` and, in an error or an acknowledgement, `nlmsgerr.error`.
        let [_, _, _, _, a, b, _, _, _, _, _, _, _, _, _, _, e, f, g, h, ..] = buffer;
        match (u16::from_ne_bytes([a, b]), i32::from_ne_bytes([e, f, g, h])) {
            _ if answer.is_err() => {}
            (NLMSG_ERROR, 0) => {}
            (NLMSG_ERROR, errno) => answer = Err(io::Error::from_raw_os_error(-errno)),
            _ => answer = Ok(buffer.get(NLMSG_HDRLEN..length).unwrap_or_default().to_vec()),
        }
    }
}

/// Returns `AF_INET` or `AF_INET6`. Netfilter's `NFPROTO_IPV4` and `NFPROTO_IPV6` have the same values.
pub fn family(address: IpAddr) -> u8 {
    if address.is_ipv4() { AF_INET } else { AF_INET6 }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}
