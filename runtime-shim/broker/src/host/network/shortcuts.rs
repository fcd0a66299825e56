//! Answers in init the calls on a socket that need not reach the supervisor, which are most of those that are
//! not on a stand-in.

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use rustix::net::SocketType;

use super::is_stand_in;
use super::socket_options::{
    IP_ADD_MEMBERSHIP, IP_ADD_SOURCE_MEMBERSHIP, IP_MCAST_JOIN_GROUP, IP_MCAST_JOIN_SOURCE_GROUP, IP_MINTTL,
    IP_OPTIONS, IPV6_2292PKTOPTIONS, IPV6_ADD_MEMBERSHIP, IPV6_MCAST_JOIN_GROUP,
    IPV6_MCAST_JOIN_SOURCE_GROUP, IPV6_MINHOPCOUNT, IPV6_RTHDR, SO_TYPE,
};
use crate::caller::Caller;
use crate::files::OPEN_PEER;
use crate::procfs::descriptor_mode;
use crate::{CONTINUE, DONE, Reply};

/// This mode bit marks a `socketpair` that was asked for as datagrams. It is really of `SOCK_SEQPACKET`,
/// which can reach nothing else.
pub const DATAGRAM_PAIR: Mode = Mode::SGID;
/// The options that are refused: source routes, the minimum TTL, and joining a multicast group, which the
/// host would announce.
const REFUSED_OPTIONS: [(i32, i32); 12] = [
    IP_OPTIONS,
    IP_MINTTL,
    IP_ADD_MEMBERSHIP,
    IP_ADD_SOURCE_MEMBERSHIP,
    IP_MCAST_JOIN_GROUP,
    IP_MCAST_JOIN_SOURCE_GROUP,
    IPV6_2292PKTOPTIONS,
    IPV6_RTHDR,
    IPV6_MINHOPCOUNT,
    IPV6_ADD_MEMBERSHIP,
    IPV6_MCAST_JOIN_GROUP,
    IPV6_MCAST_JOIN_SOURCE_GROUP,
];

/// Answers the call, or returns `None` if it needs another handler. Letting it continue is safe, since a
/// stand-in that another thread swaps in afterwards reaches nothing.
pub fn without_forwarding(name: &str, caller: &Caller<'_>) -> Option<Reply> {
    let is_request_of_a_socket = name == "ioctl" && caller.arg(1) as u32 != OPEN_PEER;
    let transfers = name.starts_with("send") || name.starts_with("recv") || ["read", "write"].contains(&name);
    if !transfers && !name.ends_with("sockopt") && !is_request_of_a_socket {
        return None;
    }
    let mode = descriptor_mode(caller.call.thread, caller.int_arg(0)).unwrap_or(0);
    let level = caller.int_arg(1);
    let option = caller.int_arg(2);
    let is_datagram_pair =
        FileType::from_raw_mode(mode) == FileType::Socket && mode & DATAGRAM_PAIR.bits() != 0;
    match name {
        _ if is_stand_in(mode) => None,
        "setsockopt" if REFUSED_OPTIONS.contains(&(level, option)) => Some(Err(Errno::NOPROTOOPT)),
        "getsockopt" if is_datagram_pair && (level, option) == SO_TYPE => {
            let kind = SocketType::DGRAM.as_raw().to_ne_bytes();
            let answer = || {
                let mut room = [0; size_of::<i32>()];
                if caller.memory.read_some(caller.arg(4), &mut room)? < room.len() {
                    return Err(Errno::FAULT);
                }
                let length = usize::try_from(i32::from_ne_bytes(room)).or(Err(Errno::INVAL))?.min(kind.len());
                caller.memory.write_from_init(caller.arg(3), kind.get(..length).unwrap_or_default())?;
                caller.memory.write_from_init(caller.arg(4), &(length as u32).to_ne_bytes()).and(DONE)
            };
            Some(answer())
        }
        _ => Some(CONTINUE),
    }
}
