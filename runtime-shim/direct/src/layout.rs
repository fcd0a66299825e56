//! Encodes and decodes the structures of `../bpf/maps.h`, as bytes.
//!
//! Nothing checks at build time that the two files agree, so change them together.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use aee_plan::{Ports, Protocol};

/// How many names one UDP socket can talk to at once.
pub const SLOTS: usize = 8;
/// The index in `counters` of the number of events that were lost.
pub const LOST: u32 = 0;
/// The index in `counters` of the flag that `Events::close` sets.
pub const CLOSED: u32 = 1;

// These are the values of `enum event`. Its last, `CROWDED`, is whatever is none of them.
pub const ALLOWED: u16 = 1;
pub const DENIED: u16 = 2;
pub const DENIED_INBOUND: u16 = 3;
pub const ALLOWED_INBOUND: u16 = 4;
pub const DENIED_SOCKET: u16 = 5;
pub const DENIED_ROUTE: u16 = 6;

const IPPROTO_TCP: u16 = 6;
const IPPROTO_UDP: u16 = 17;

/// A `struct endpoint`: an IPv6 or IPv4-mapped address, a port and a protocol number.
pub type Endpoint = [u8; 20];
/// A `struct contact`: an endpoint, our own port and the kind of event.
pub type Contact = [u8; 24];

pub fn protocol_number(protocol: Protocol) -> u16 {
    if protocol == Protocol::Tcp { IPPROTO_TCP } else { IPPROTO_UDP }
}

/// Returns an endpoint's address and protocol number.
pub fn read_endpoint(&[address @ .., p0, p1, n0, n1]: &Endpoint) -> (SocketAddr, u16) {
    let address = Ipv6Addr::from(address).to_canonical();
    ((address, u16::from_be_bytes([p0, p1])).into(), u16::from_ne_bytes([n0, n1]))
}

/// Returns a contact's peer, our own port, and the kind of event.
pub fn read_contact(&[peer @ .., p0, p1, k0, k1]: &Contact) -> (Endpoint, u16, u16) {
    (peer, u16::from_be_bytes([p0, p1]), u16::from_ne_bytes([k0, k1]))
}

/// Encodes a key of the `flows` map, which is a contact with no kind.
pub fn flow(protocol: Protocol, peer: SocketAddr, gateway_port: u16) -> Contact {
    let address = match peer.ip() {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    join(&[
        &address.octets(),
        &peer.port().to_be_bytes(),
        &protocol_number(protocol).to_ne_bytes(),
        &gateway_port.to_be_bytes(),
    ])
}

/// Encodes a `struct block`. `nested` says that some shorter block contains this one.
pub fn block(class: u32, length: u8, nested: bool) -> [u8; 8] {
    join(&[&class.to_be_bytes(), &u16::from(length).to_ne_bytes(), &u16::from(nested).to_ne_bytes()])
}

/// Returns the trie keys that cover a range of ports, each with its prefix length in bits.
pub fn port_keys(
    class: u32,
    protocol: Protocol,
    Ports(first, last): Ports,
) -> impl Iterator<Item = (u32, [u8; 8])> {
    let (mut from, until) = (u32::from(first), u32::from(last) + 1);
    std::iter::from_fn(move || {
        let free_bits = until.checked_sub(from)?.checked_ilog2()?.min(from.trailing_zeros());
        let key = join(&[
            &class.to_be_bytes(),
            &protocol_number(protocol).to_be_bytes(),
            &(from as u16).to_be_bytes(),
        ]);
        from += 1 << free_bits;
        Some((64 - free_bits, key))
    })
}

/// Concatenates `parts`, and pads the result with zeros.
pub fn join<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_keys_cover_their_range_and_nothing_else() {
        for (first, last) in
            [(1, 65535), (80, 80), (79, 82), (1023, 1025), (32768, 65535), (65535, 65535), (0, 65535)]
        {
            let covered = port_keys(0, Protocol::Tcp, Ports(first, last)).flat_map(|(length, key)| {
                let start = u32::from(u16::from_be_bytes([key[6], key[7]]));
                assert_eq!(start % (1 << (64 - length)), 0);
                start..start + (1 << (64 - length))
            });
            assert!(covered.eq(u32::from(first)..=u32::from(last)), "{first}-{last}");
        }
    }
}
