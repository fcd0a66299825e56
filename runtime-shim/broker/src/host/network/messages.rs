//! Sending and receiving on a UDP socket: copies datagrams and their addresses from and to the caller's memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aee_sys::{Call, Notifications};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::net::{self, RecvFlags};
use syscalls::Sysno;

use super::address::Address;
use super::datagrams::{Datagrams, MAX_DATAGRAM, StandIn};
use crate::caller::Caller;
use crate::{Reply, returns};

/// Of a message, and messages of a call.
const MAX_PARTS: u64 = 1024;
/// The layout of `msghdr` and `mmsghdr`.
const NAME_SIZE: u64 = 8;
const CONTROL_SIZE: u64 = 40;
const FLAGS: u64 = 48;
const LENGTH: u64 = 56;
const STRIDE: u64 = 64;
/// How often a waiting caller is looked at for signals.
const TICK: Duration = Duration::from_millis(20);

/// Where one datagram and its address lie.
struct Message {
    name: u64,
    name_size: u64,
    /// Address and length.
    parts: Vec<[u64; 2]>,
}

impl Message {
    fn at(caller: &Caller<'_>, header: u64) -> Result<Self, Errno> {
        let [name, name_size, parts, count] = caller.words(header)?;
        let count = Some(count).filter(|count| *count <= MAX_PARTS).ok_or(Errno::MSGSIZE)?;
        let parts =
            (0..count).map(|index| caller.words(parts.wrapping_add(16 * index))).collect::<Result<_, _>>()?;
        Ok(Self { name, name_size, parts })
    }

    /// Of `sendto` or `recvfrom`.
    fn in_arguments(caller: &Caller<'_>) -> Self {
        Self {
            name: caller.word(4),
            name_size: caller.word(5),
            parts: vec![[caller.word(1), caller.word(2)]],
        }
    }
}

/// Does `one` for each header of `sendmmsg` or `recvmmsg`, until it fails.
fn each(caller: &Caller<'_>, mut one: impl FnMut(u64) -> Result<usize, Errno>) -> Result<usize, Errno> {
    let count = u64::from(caller.word(2) as u32).min(MAX_PARTS);
    for index in 0..count {
        let header = caller.word(1).wrapping_add(STRIDE * index);
        match one(header) {
            Ok(length) => caller.write(header.wrapping_add(LENGTH), &(length as u32).to_ne_bytes())?,
            Err(errno) => return if index == 0 { Err(errno) } else { Ok(index as usize) },
        }
    }
    Ok(count as usize)
}

pub fn send(name: &str, caller: &Caller<'_>, inode: u64, datagrams: &mut Datagrams) -> Reply {
    datagrams.drain(inode);
    let mut send = |Message { name, name_size, parts }| {
        let socket = datagrams.get(inode)?;
        let to = match name {
            0 => socket.peer.ok_or(Errno::DESTADDRREQ)?,
            _ => Address::read(caller, name, name_size)?.target(socket.ipv6)?,
        };
        let mut bytes = Vec::new();
        for [address, length] in parts {
            let fits = length <= (MAX_DATAGRAM - bytes.len()) as u64;
            bytes.extend(fits.then(|| caller.read(address, length as usize)).ok_or(Errno::MSGSIZE)??);
        }
        datagrams.send(inode, to, &bytes).map(|()| bytes.len())
    };
    returns(match name {
        "sendto" => send(Message::in_arguments(caller)),
        "sendmsg" => send(Message::at(caller, caller.word(1))?),
        _ => each(caller, |header| send(Message::at(caller, header)?)),
    }?)
}

/// The callers that wait for a datagram, each with its socket and its deadline.
#[derive(Default)]
pub struct Receivers(Vec<(Call, u64, Option<Instant>)>);

impl Receivers {
    pub fn tick(&self) -> Option<Duration> {
        self.0.first().map(|_| TICK)
    }

    pub fn receive(&mut self, caller: &Caller<'_>, inode: u64, datagrams: &mut Datagrams) -> Reply {
        let socket = datagrams.get(inode)?;
        let never_waits = flags(caller).intersects(RecvFlags::DONTWAIT | RecvFlags::ERRQUEUE);
        match take(caller, socket) {
            Err(Errno::AGAIN) if !never_waits && !fcntl_getfl(&socket.theirs)?.contains(OFlags::NONBLOCK) => {
                let deadline = socket_timeout(&socket.theirs, Timeout::Recv)?
                    .and_then(|time| Instant::now().checked_add(time));
                self.0.push((caller.call, inode, deadline));
                Ok(None)
            }
            taken => returns(taken?),
        }
    }

    pub fn retry(&mut self, listener: &Arc<Notifications>, datagrams: &mut Datagrams) {
        self.0.retain(|&(call, inode, deadline)| {
            let caller = Caller::new(listener, call);
            let socket = datagrams.get(inode).ok().filter(|_| listener.is_waiting(&call));
            let taken = match socket.map_or(Err(Errno::BADF), |socket| take(&caller, socket)) {
                Err(Errno::AGAIN) if caller.has_signal() => Err(Errno::INTR),
                Err(Errno::AGAIN) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    return true;
                }
                taken => taken,
            };
            caller.answer(taken.and_then(returns));
            false
        });
    }
}

fn is(caller: &Caller<'_>, call: Sysno) -> bool {
    caller.call.number.cast_signed() == call.id()
}

fn flags(caller: &Caller<'_>) -> RecvFlags {
    RecvFlags::from_bits_retain(caller.word(if is(caller, Sysno::recvmsg) { 2 } else { 3 }) as u32)
}

/// Never waits.
fn take(caller: &Caller<'_>, socket: &mut StandIn) -> Result<usize, Errno> {
    let flags = flags(caller);
    let mut one = |message: Message, name_size: u64, header: Option<u64>| {
        let source = socket.source().filter(|_| !flags.contains(RecvFlags::ERRQUEUE)).ok_or(Errno::AGAIN)?;
        let mut bytes = Vec::with_capacity(MAX_DATAGRAM);
        net::recv(
            &socket.theirs,
            rustix::buffer::spare_capacity(&mut bytes),
            RecvFlags::DONTWAIT | (flags & RecvFlags::PEEK),
        )?;
        if !flags.contains(RecvFlags::PEEK) {
            socket.note_read();
        }
        let mut rest = bytes.as_slice();
        for [address, room] in message.parts {
            let part;
            (part, rest) = rest.split_at(rest.len().min(room as usize));
            caller.write(address, part)?;
        }
        if message.name != 0 {
            caller.write_sized(message.name, name_size, &Address::Ip(source).bytes(socket.ipv6))?;
        }
        if let Some(header) = header {
            let cut_short = if rest.is_empty() { RecvFlags::empty() } else { RecvFlags::TRUNC };
            caller.write(header.wrapping_add(CONTROL_SIZE), &[0; 8])?;
            caller.write(header.wrapping_add(FLAGS), &cut_short.bits().to_ne_bytes())?;
        }
        Ok(if flags.contains(RecvFlags::TRUNC) { bytes.len() } else { bytes.len() - rest.len() })
    };
    if is(caller, Sysno::recvfrom) {
        return one(Message::in_arguments(caller), caller.word(5), None);
    }
    let mut by_header =
        |header: u64| one(Message::at(caller, header)?, header.wrapping_add(NAME_SIZE), Some(header));
    if is(caller, Sysno::recvmsg) { by_header(caller.word(1)) } else { each(caller, by_header) }
}
