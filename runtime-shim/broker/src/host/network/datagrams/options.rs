//! Serves a datagram socket's options and ioctls. Its twin takes the options that only shape a datagram or
//! ask about one.
//!
//! Timeouts are the stand-in's own. The rest would reach beyond the sandbox, and are remembered and do
//! nothing.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::sockopt;

use super::super::socket_options::*;
use super::stand_in::{StandIn, next_length};
use crate::caller::Caller;
use crate::{CONTINUE, DONE, Reply, errno};

/// The ioctl that asks for the length of the next datagram.
pub const FIONREAD: u32 = 0x541b;
/// This is longer than a multicast group's address with its source.
const MAX_VALUE_BYTES: usize = 512;
/// The broker remembers only options whose numbers are below this.
const OPTION_LIMIT: i32 = 128;

/// Where the value of an option is kept.
enum OptionOwner {
    StandIn,
    Twin,
    Broker,
}

fn owner_of(option: (i32, i32)) -> Result<OptionOwner, Errno> {
    Ok(match option {
        SO_RCVTIMEO_OLD | SO_SNDTIMEO_OLD | SO_RCVTIMEO_NEW | SO_SNDTIMEO_NEW => OptionOwner::StandIn,
        SO_TYPE | SO_BROADCAST | SO_SNDBUF | SO_RCVBUF | SO_KEEPALIVE | SO_PRIORITY | SO_TIMESTAMP_OLD
        | SO_TIMESTAMPNS_OLD | SO_PROTOCOL | SO_DOMAIN => OptionOwner::Twin,
        IP_TOS | IP_TTL | IP_PKTINFO | IP_MTU_DISCOVER | IP_RECVTTL | IP_RECVTOS | IP_MULTICAST_TTL
        | IP_MULTICAST_LOOP => OptionOwner::Twin,
        IPV6_UNICAST_HOPS | IPV6_MULTICAST_HOPS | IPV6_MULTICAST_LOOP | IPV6_MTU_DISCOVER
        | IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT | IPV6_DONTFRAG | IPV6_RECVTCLASS | IPV6_TCLASS => {
            OptionOwner::Twin
        }
        // Programs try these two, and otherwise send and receive one datagram at a time.
        UDP_SEGMENT | UDP_GRO => return Err(Errno::NOPROTOOPT),
        (SOL_SOCKET | SOL_IP | SOL_IPV6, 0..OPTION_LIMIT) => OptionOwner::Broker,
        _ => return Err(Errno::NOPROTOOPT),
    })
}

pub fn set(caller: &Caller<'_>, socket: &mut StandIn) -> Reply {
    let option = (caller.int_arg(1), caller.int_arg(2));
    let length = usize::try_from(caller.int_arg(4)).map_err(|_| Errno::INVAL)?;
    let value = caller.read(caller.arg(3), length.min(MAX_VALUE_BYTES))?;
    // What waits to be read counts toward the buffer of the end that has sent it.
    match option {
        SO_RCVBUF => grow_send_buffer(&socket.ours, &value),
        SO_SNDBUF => grow_send_buffer(&socket.theirs, &value),
        _ => {}
    }
    match owner_of(option)? {
        OptionOwner::StandIn => CONTINUE,
        OptionOwner::Twin => {
            aee_sys::set_option_bytes(socket.twin.as_fd(), option, &value).map_err(errno).and(DONE)
        }
        OptionOwner::Broker if option.0 != SOL_SOCKET && socket.is_unix() => Err(Errno::OPNOTSUPP),
        OptionOwner::Broker if option.0 == SOL_IPV6 && !socket.is_ipv6() => Err(Errno::NOPROTOOPT),
        OptionOwner::Broker => {
            socket.remembered.insert(option, value);
            DONE
        }
    }
}

/// Grows an end's send buffer. It never shrinks, since the largest datagram must always fit.
fn grow_send_buffer(end: &OwnedFd, value: &[u8]) {
    let wanted = value.first_chunk().copied().map_or(0, u32::from_ne_bytes) as usize;
    // The kernel reports twice the size that was set.
    if sockopt::socket_send_buffer_size(end).is_ok_and(|size| size < 2 * wanted) {
        let _ = sockopt::set_socket_send_buffer_size(end, wanted);
    }
}

/// Serves `FIONREAD`, and the ioctls that ask for an interface's address.
pub fn ioctl(caller: &Caller<'_>, socket: &StandIn) -> Reply {
    let request = caller.arg(1) as u32;
    let address = caller.arg(2);
    if request == FIONREAD {
        let length = next_length(&socket.theirs).unwrap_or(0) as u32;
        return caller.write(address, &length.to_ne_bytes()).and(DONE);
    }
    let mut interface = caller.read_words(address)?;
    aee_sys::interface_address(socket.twin.as_fd(), request, &mut interface).map_err(errno)?;
    caller.write(address, interface.map(u64::to_ne_bytes).as_flattened()).and(DONE)
}

pub fn get(caller: &Caller<'_>, socket: &mut StandIn) -> Reply {
    let option = (caller.int_arg(1), caller.int_arg(2));
    let room =
        caller.read(caller.arg(4), size_of::<u32>())?.first_chunk().copied().map_or(0, u32::from_ne_bytes)
            as usize;
    let of_twin =
        || aee_sys::option_bytes(socket.twin.as_fd(), option, room.min(MAX_VALUE_BYTES)).map_err(errno);
    let mut value = match owner_of(option)? {
        OptionOwner::StandIn => return CONTINUE,
        OptionOwner::Twin => of_twin()?,
        OptionOwner::Broker if option == SO_ERROR => {
            socket.take_error().err().map_or(0, Errno::raw_os_error).to_ne_bytes().to_vec()
        }
        OptionOwner::Broker => {
            socket.remembered.get(&option).cloned().unwrap_or_else(|| vec![0; size_of::<i32>()])
        }
    };
    value.truncate(room);
    caller.write_sized(caller.arg(3), caller.arg(4), &value).and(DONE)
}
