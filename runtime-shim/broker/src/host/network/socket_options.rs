//! The kernel's numbers for socket options, each as a pair of its level and its name.
//!
//! They are those of x86-64 and AArch64. A control message about an option has the same pair.

pub const SOL_IP: i32 = 0;
pub const SOL_SOCKET: i32 = 1;
const SOL_UDP: i32 = 17;
pub const SOL_IPV6: i32 = 41;

pub const SO_REUSEADDR: (i32, i32) = (SOL_SOCKET, 2);
pub const SO_TYPE: (i32, i32) = (SOL_SOCKET, 3);
pub const SO_ERROR: (i32, i32) = (SOL_SOCKET, 4);
pub const SO_BROADCAST: (i32, i32) = (SOL_SOCKET, 6);
pub const SO_SNDBUF: (i32, i32) = (SOL_SOCKET, 7);
pub const SO_RCVBUF: (i32, i32) = (SOL_SOCKET, 8);
pub const SO_KEEPALIVE: (i32, i32) = (SOL_SOCKET, 9);
pub const SO_PRIORITY: (i32, i32) = (SOL_SOCKET, 12);
pub const SO_REUSEPORT: (i32, i32) = (SOL_SOCKET, 15);
pub const SO_PASSCRED: (i32, i32) = (SOL_SOCKET, 16);
pub const SO_RCVTIMEO_OLD: (i32, i32) = (SOL_SOCKET, 20);
pub const SO_SNDTIMEO_OLD: (i32, i32) = (SOL_SOCKET, 21);
pub const SO_TIMESTAMP_OLD: (i32, i32) = (SOL_SOCKET, 29);
pub const SO_TIMESTAMPNS_OLD: (i32, i32) = (SOL_SOCKET, 35);
pub const SO_PROTOCOL: (i32, i32) = (SOL_SOCKET, 38);
pub const SO_DOMAIN: (i32, i32) = (SOL_SOCKET, 39);
pub const SO_RCVTIMEO_NEW: (i32, i32) = (SOL_SOCKET, 66);
pub const SO_SNDTIMEO_NEW: (i32, i32) = (SOL_SOCKET, 67);

pub const IP_TOS: (i32, i32) = (SOL_IP, 1);
pub const IP_TTL: (i32, i32) = (SOL_IP, 2);
pub const IP_OPTIONS: (i32, i32) = (SOL_IP, 4);
pub const IP_PKTINFO: (i32, i32) = (SOL_IP, 8);
pub const IP_MTU_DISCOVER: (i32, i32) = (SOL_IP, 10);
pub const IP_RECVTTL: (i32, i32) = (SOL_IP, 12);
pub const IP_RECVTOS: (i32, i32) = (SOL_IP, 13);
pub const IP_MINTTL: (i32, i32) = (SOL_IP, 21);
pub const IP_MULTICAST_TTL: (i32, i32) = (SOL_IP, 33);
pub const IP_MULTICAST_LOOP: (i32, i32) = (SOL_IP, 34);
pub const IP_ADD_MEMBERSHIP: (i32, i32) = (SOL_IP, 35);
pub const IP_ADD_SOURCE_MEMBERSHIP: (i32, i32) = (SOL_IP, 39);
// The kernel's names for the next two have no prefix, since they exist at both IP levels.
pub const IP_MCAST_JOIN_GROUP: (i32, i32) = (SOL_IP, 42);
pub const IP_MCAST_JOIN_SOURCE_GROUP: (i32, i32) = (SOL_IP, 46);

pub const IPV6_2292PKTOPTIONS: (i32, i32) = (SOL_IPV6, 6);
pub const IPV6_UNICAST_HOPS: (i32, i32) = (SOL_IPV6, 16);
pub const IPV6_MULTICAST_HOPS: (i32, i32) = (SOL_IPV6, 18);
pub const IPV6_MULTICAST_LOOP: (i32, i32) = (SOL_IPV6, 19);
pub const IPV6_ADD_MEMBERSHIP: (i32, i32) = (SOL_IPV6, 20);
pub const IPV6_MTU_DISCOVER: (i32, i32) = (SOL_IPV6, 23);
pub const IPV6_V6ONLY: (i32, i32) = (SOL_IPV6, 26);
// The kernel's names for the next two have no prefix, since they exist at both IP levels.
pub const IPV6_MCAST_JOIN_GROUP: (i32, i32) = (SOL_IPV6, 42);
pub const IPV6_MCAST_JOIN_SOURCE_GROUP: (i32, i32) = (SOL_IPV6, 46);
pub const IPV6_RECVPKTINFO: (i32, i32) = (SOL_IPV6, 49);
pub const IPV6_RECVHOPLIMIT: (i32, i32) = (SOL_IPV6, 51);
pub const IPV6_HOPLIMIT: (i32, i32) = (SOL_IPV6, 52);
pub const IPV6_RTHDR: (i32, i32) = (SOL_IPV6, 57);
pub const IPV6_DONTFRAG: (i32, i32) = (SOL_IPV6, 62);
pub const IPV6_RECVTCLASS: (i32, i32) = (SOL_IPV6, 66);
pub const IPV6_TCLASS: (i32, i32) = (SOL_IPV6, 67);
pub const IPV6_MINHOPCOUNT: (i32, i32) = (SOL_IPV6, 73);

pub const UDP_SEGMENT: (i32, i32) = (SOL_UDP, 103);
pub const UDP_GRO: (i32, i32) = (SOL_UDP, 104);
