//! Serves sending and receiving on a stand-in: copies datagrams, addresses and control messages from and to
//! the caller.
//!
//! Nothing here blocks. A call that would is kept unanswered, and tried again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aee_sys::{Call, Notifications};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::net::{RecvFlags, ReturnFlags, UCred};
use rustix::process::{Pid, getegid, geteuid};
use syscalls::Sysno;

use super::super::SocketFile;
use super::super::address::Address;
use super::super::socket_options::SO_PASSCRED;
use super::Datagrams;
use super::control::{self, ControlWriter, SCM_CREDENTIALS, SCM_RIGHTS};
use super::stand_in::{Datagram, Destination, StandIn};
use crate::caller::Caller;
use crate::{CONTINUE, Reply, returns};

/// The kernel's limit for the `iovec`s of a message, and for the messages of a call.
const UIO_MAXIOV: u64 = 1024;
/// This is more than a socket's buffer holds.
const MAX_BYTES: u64 = 4 << 20;
const MAX_CONTROL_BYTES: u64 = 128 << 10;
/// These are offsets in `msghdr` and `mmsghdr`, and the size of the latter.
const MSG_NAMELEN_OFFSET: u64 = 8;
const MSG_CONTROLLEN_OFFSET: u64 = 40;
const MSG_FLAGS_OFFSET: u64 = 48;
const MSG_LEN_OFFSET: u64 = 56;
const MMSGHDR_BYTES: u64 = 64;
const IOVEC_BYTES: u64 = 16;
const MSG_WAITFORONE: u32 = 0x1_0000;
/// The interval at which a blocked caller is checked for signals.
const TICK: Duration = Duration::from_millis(10);

/// Where one datagram, its address and its control messages lie in the caller's memory. Each pair is an
/// address and a length.
#[derive(Default)]
struct MessageLayout {
    name: [u64; 2],
    parts: Vec<[u64; 2]>,
    control: [u64; 2],
    header: Option<u64>,
}

impl MessageLayout {
    fn read(caller: &Caller<'_>, name: &str, index: u64) -> Result<Self, Errno> {
        let parts = vec![[caller.arg(1), caller.arg(2)]];
        match name {
            "read" | "write" => return Ok(Self { parts, ..Self::default() }),
            "sendto" | "recvfrom" => {
                return Ok(Self { name: [caller.arg(4), caller.arg(5)], parts, ..Self::default() });
            }
            _ => {}
        }
        let header = caller.arg(1).wrapping_add(MMSGHDR_BYTES * index);
        let [name, name_size, parts, count, control, control_size] = caller.read_words(header)?;
        let count = Some(count).filter(|count| *count <= UIO_MAXIOV).ok_or(Errno::MSGSIZE)?;
        let parts = (0..count)
            .map(|index| caller.read_words(parts.wrapping_add(IOVEC_BYTES * index)))
            .collect::<Result<_, _>>()?;
        Ok(Self { name: [name, name_size], parts, control: [control, control_size], header: Some(header) })
    }
}

/// A call that sends or receives, until it has been answered.
struct Transfer {
    call: Call,
    name: &'static str,
    inode: u64,
    /// What the first message's address names, if that is a path.
    file: Option<SocketFile>,
    /// The number of messages that have been transferred.
    count: u64,
    deadline: Option<Instant>,
}

/// The callers that wait for a datagram, or for room to send one.
#[derive(Default)]
pub struct BlockedTransfers(Vec<Transfer>);

impl BlockedTransfers {
    pub fn tick(&self, datagrams: &Datagrams) -> Option<Duration> {
        (!self.0.is_empty() || datagrams.is_behind()).then_some(TICK)
    }

    /// Serves a call that sends or receives. If it must block, it is answered by a later `retry`.
    pub fn start(
        &mut self,
        caller: &Caller<'_>,
        inode: u64,
        file: Option<SocketFile>,
        datagrams: &mut Datagrams,
    ) -> Reply {
        datagrams.pump();
        let name = Sysno::new(caller.call.number as usize).ok_or(Errno::NOSYS)?.name();
        let mut transfer = Transfer { call: caller.call, name, inode, file, count: 0, deadline: None };
        let reply = transfer.attempt(caller, datagrams);
        self.retry(caller.listener, datagrams);
        let socket = &datagrams.get(inode)?.theirs;
        let never_waits = transfer.flags(caller).intersects(RecvFlags::DONTWAIT | RecvFlags::ERRQUEUE);
        if !matches!(reply, Err(Errno::AGAIN))
            || never_waits
            || fcntl_getfl(socket)?.contains(OFlags::NONBLOCK)
        {
            return transfer.conclude(reply);
        }
        let timeout = socket_timeout(socket, if transfer.sends() { Timeout::Send } else { Timeout::Recv })?;
        transfer.deadline = timeout.and_then(|time| Instant::now().checked_add(time));
        self.0.push(transfer);
        Ok(None)
    }

    pub fn retry(&mut self, listener: &Arc<Notifications>, datagrams: &mut Datagrams) {
        self.0.retain_mut(|transfer| {
            if !listener.is_waiting(&transfer.call) {
                return false;
            }
            let caller = Caller::new(listener, transfer.call);
            let reply = match transfer.attempt(&caller, datagrams) {
                Err(Errno::AGAIN) if caller.has_signal() => Err(Errno::INTR),
                Err(Errno::AGAIN) if transfer.deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    return true;
                }
                reply => reply,
            };
            caller.answer(transfer.conclude(reply));
            false
        });
    }
}

impl Transfer {
    fn sends(&self) -> bool {
        self.name.starts_with("send") || self.name == "write"
    }

    fn flags(&self, caller: &Caller<'_>) -> RecvFlags {
        RecvFlags::from_bits_retain(match self.name {
            "read" | "write" => 0,
            "sendmsg" | "recvmsg" => caller.arg(2) as u32,
            _ => caller.arg(3) as u32,
        })
    }

    /// Returns the final reply. A call that has transferred some of its messages reports those, and no error.
    fn conclude(&self, reply: Reply) -> Reply {
        if reply.is_err() && self.count > 0 { returns(self.count as usize) } else { reply }
    }

    /// Transfers as many messages as it can without blocking.
    fn attempt(&mut self, caller: &Caller<'_>, datagrams: &mut Datagrams) -> Reply {
        let flags = self.flags(caller);
        let has_many = self.name.ends_with("mmsg");
        let wanted = if has_many { u64::from(caller.arg(2) as u32).min(UIO_MAXIOV) } else { 1 };
        while self.count < wanted {
            let message = MessageLayout::read(caller, self.name, self.count)?;
            let done = match self.sends() {
                true => self.send(caller, &message, datagrams),
                false => receive(caller, &message, flags, datagrams.get(self.inode)?).map(Some),
            };
            let length = match done {
                Ok(Some(length)) if has_many => length as u32,
                Ok(Some(length)) => return returns(length),
                Ok(None) if self.count == 0 => return CONTINUE,
                Ok(None) => break,
                Err(Errno::AGAIN) if self.count > 0 && flags.bits() & MSG_WAITFORONE != 0 => break,
                Err(errno) => return Err(errno),
            };
            caller.write(message.header.unwrap_or(0).wrapping_add(MSG_LEN_OFFSET), &length.to_ne_bytes())?;
            self.count += 1;
        }
        returns(self.count as usize)
    }

    /// Sends one message, and returns its length. Returns `None` if it carries descriptors, which only the
    /// kernel can take from the caller.
    fn send(
        &self,
        caller: &Caller<'_>,
        message: &MessageLayout,
        datagrams: &mut Datagrams,
    ) -> Result<Option<usize>, Errno> {
        datagrams.drain(self.inode);
        let socket = datagrams.get(self.inode)?;
        socket.take_error()?;
        if socket.is_shut_for_writing() {
            return Err(Errno::PIPE);
        }
        let to = match message.name {
            [address, length] if address != 0 && length as u32 != 0 => {
                let file = self.file.clone().filter(|_| self.count == 0);
                Destination { address: Address::read(caller, address, length)?, file }
            }
            _ => socket.peer.clone().ok_or(if socket.is_unix() {
                Errno::NOTCONN
            } else {
                Errno::DESTADDRREQ
            })?,
        };
        let mut datagram = Datagram { flags: self.flags(caller).bits().cast_signed(), ..Datagram::default() };
        for &[address, length] in &message.parts {
            if length > MAX_BYTES - datagram.bytes.len() as u64 {
                return Err(Errno::MSGSIZE);
            }
            datagram.bytes.extend(caller.read(address, length as usize)?);
        }
        let [address, length] = message.control;
        if length > MAX_CONTROL_BYTES {
            return Err(Errno::NOBUFS);
        }
        let control = caller.read(address, length as usize)?;
        if !socket.is_unix() {
            datagram.control = control;
        } else if socket.stalled.is_some() {
            return Err(Errno::AGAIN);
        } else if control::parse(&control)?.iter().any(|(kind, data)| *kind == SCM_RIGHTS && !data.is_empty())
        {
            let to = datagrams.unix_peer(to)?;
            datagrams.get(self.inode)?.target_of_rights = Some(to);
            return Ok(None);
        } else {
            let pid = Pid::from_raw(caller.process_id()? as i32).ok_or(Errno::SRCH)?;
            datagram.sender = Some(UCred { pid, uid: geteuid(), gid: getegid() });
        }
        datagrams.send(self.inode, &to, &datagram).map(|()| Some(datagram.bytes.len()))
    }
}

fn receive(
    caller: &Caller<'_>,
    message: &MessageLayout,
    flags: RecvFlags,
    socket: &mut StandIn,
) -> Result<usize, Errno> {
    if flags.contains(RecvFlags::ERRQUEUE) {
        return Err(Errno::AGAIN);
    }
    let (source, datagram) = socket.take(flags.contains(RecvFlags::PEEK))?;
    let mut rest = datagram.bytes.as_slice();
    for &[address, room] in &message.parts {
        let part;
        (part, rest) = rest.split_at(rest.len().min(room as usize));
        caller.write(address, part)?;
    }
    let [name, name_size] = message.name;
    if name != 0 {
        let is_unnamed = source == Address::Unspecified || source == Address::Abstract(Vec::new());
        let size = message.header.map_or(name_size, |header| header.wrapping_add(MSG_NAMELEN_OFFSET));
        caller.write_sized(
            name,
            size,
            &if is_unnamed { Vec::new() } else { source.bytes(socket.is_ipv6()) },
        )?;
    }
    if let Some(header) = message.header {
        let [address, room] = message.control;
        let room = if address == 0 { 0 } else { room as usize };
        let control = control_for(caller, &datagram, socket, room, flags.contains(RecvFlags::CMSG_CLOEXEC))?;
        let mut returned = ReturnFlags::from_bits_retain((flags & RecvFlags::CMSG_CLOEXEC).bits());
        returned.set(ReturnFlags::TRUNC, !rest.is_empty());
        returned.set(ReturnFlags::CTRUNC, control.is_truncated);
        caller.write(address, &control.bytes)?;
        caller.write(header.wrapping_add(MSG_CONTROLLEN_OFFSET), &control.bytes.len().to_ne_bytes())?;
        caller.write(header.wrapping_add(MSG_FLAGS_OFFSET), &returned.bits().to_ne_bytes())?;
    }
    Ok(if flags.contains(RecvFlags::TRUNC) {
        datagram.bytes.len()
    } else {
        datagram.bytes.len() - rest.len()
    })
}

/// Builds the control messages of a received datagram, and gives the caller as many of its descriptors as
/// fit.
fn control_for(
    caller: &Caller<'_>,
    datagram: &Datagram,
    socket: &StandIn,
    room: usize,
    close_on_exec: bool,
) -> Result<ControlWriter, Errno> {
    let mut control = ControlWriter::with_room(room);
    for message in control::parse(&datagram.control)? {
        control.push(message);
    }
    if let Some(UCred { pid, uid, gid }) =
        datagram.sender.filter(|_| socket.is_unix() && socket.is_set(SO_PASSCRED))
    {
        let ids = [pid.as_raw_pid().cast_unsigned(), uid.as_raw(), gid.as_raw()];
        control.push((SCM_CREDENTIALS, ids.map(u32::to_ne_bytes).as_flattened()));
    }
    let fitting = datagram.rights.iter().take(control.room_for_data().unwrap_or(0) / size_of::<i32>());
    let given: Vec<_> =
        fitting.map_while(|file| caller.give(file, None, close_on_exec).ok()).map(i32::to_ne_bytes).collect();
    control.is_truncated |= given.len() < datagram.rights.len();
    if !given.is_empty() {
        control.push((SCM_RIGHTS, given.as_flattened()));
    }
    Ok(control)
}
