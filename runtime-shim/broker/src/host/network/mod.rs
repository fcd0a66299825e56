//! A network of the sandbox's own, played on the host's: its loopback is private, and all else leads to the gateway.

mod address;
mod datagrams;
mod held;
mod listeners;
mod messages;
mod roll;
mod routes;
mod streams;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aee_sys::Notifications;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::Pid;

use self::datagrams::Datagrams;
use self::messages::Receivers;
pub use self::routes::Routes;
use self::streams::Streams;
use crate::caller::Caller;
use crate::host::Writable;
use crate::{DONE, GO_ON, Reply};

/// The descriptors that UDP sockets are given, so that the filter can tell their calls from TCP's by number.
/// They are the last that `select` takes.
pub const STAND_INS: Range<i32> = 768..1024;

pub struct Network {
    streams: Streams,
    datagrams: Datagrams,
    receivers: Receivers,
}

/// The arguments of `socket`.
struct Wanted {
    family: AddressFamily,
    kind: SocketType,
    flags: SocketFlags,
    protocol: i32,
}

impl Wanted {
    fn of(caller: &Caller<'_>) -> Result<Self, Errno> {
        let (family, kind) =
            (u16::try_from(caller.int(0)).map_err(|_| Errno::AFNOSUPPORT)?, caller.word(1) as u32);
        let (family, flags) = (AddressFamily::from_raw(family), SocketFlags::from_bits_retain(kind & !0xf));
        Ok(Self { family, kind: SocketType::from_raw(kind & 0xf), flags, protocol: caller.int(2) })
    }

    /// A Unix datagram socket could send to any of the host's. This kind keeps messages apart as well, and cannot.
    fn stream_kind(&self) -> SocketType {
        if self.kind == SocketType::STREAM { self.kind } else { SocketType::SEQPACKET }
    }

    fn own_flags(&self) -> SocketFlags {
        self.flags | SocketFlags::CLOEXEC
    }

    fn closes_on_exec(&self) -> bool {
        self.flags.contains(SocketFlags::CLOEXEC)
    }
}

impl Network {
    pub fn new(
        routes: Arc<Routes>,
        sockets: &[PathBuf],
        writable: Writable,
        refused: Box<dyn Fn(&Path) + Send>,
        init: Pid,
    ) -> Result<Self, Errno> {
        let streams = Streams::new(Arc::clone(&routes), sockets, writable, refused, init)?;
        Ok(Self { streams, datagrams: Datagrams::new(routes, init)?, receivers: Receivers::default() })
    }

    /// What to wait on, and for how long at most, before `pump`.
    pub fn interest(&self) -> (BorrowedFd<'_>, Option<Duration>) {
        (self.datagrams.as_fd(), self.receivers.tick())
    }

    pub fn pump(&mut self, listener: &Arc<Notifications>) {
        self.datagrams.pump();
        self.receivers.retry(listener, &mut self.datagrams);
    }

    pub fn reply(&mut self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        Some(match name {
            "socket" => Wanted::of(caller).and_then(|wanted| self.create(caller, &wanted)),
            "socketpair" => Wanted::of(caller).and_then(|wanted| pair(caller, &wanted)),
            "connect" | "bind" | "listen" | "getsockname" | "getpeername" | "getsockopt" | "setsockopt"
            | "sendto" | "sendmsg" | "sendmmsg" | "recvfrom" | "recvmsg" | "recvmmsg" => {
                match caller.socket() {
                    Ok(inode) if !self.datagrams.has(inode) => self.streams.reply(name, caller, inode),
                    Ok(inode) if name.starts_with("send") => {
                        messages::send(name, caller, inode, &mut self.datagrams)
                            .inspect(|_| self.receivers.retry(caller.listener, &mut self.datagrams))
                    }
                    Ok(inode) if name.starts_with("recv") => {
                        self.receivers.receive(caller, inode, &mut self.datagrams)
                    }
                    Ok(inode) => self.datagrams.reply(name, caller, inode),
                    Err(errno) if matches!(name, "connect" | "listen") => Err(errno),
                    Err(_) => GO_ON,
                }
            }
            _ => return None,
        })
    }

    /// The one that the call's first argument names, for init to bind to a path.
    pub fn unbound_unix_socket(&mut self, caller: &Caller<'_>) -> Option<Arc<OwnedFd>> {
        self.streams.unbound_unix_socket(caller.socket().ok()?)
    }

    fn create(&mut self, caller: &Caller<'_>, wanted: &Wanted) -> Reply {
        let (tcp, udp) = (6, 17);
        match (wanted.family, wanted.kind) {
            (AddressFamily::UNIX, _) => self.streams.create(caller, wanted),
            (AddressFamily::INET | AddressFamily::INET6, kind) => match kind {
                SocketType::STREAM if [0, tcp].contains(&wanted.protocol) => {
                    self.streams.create(caller, wanted)
                }
                SocketType::DGRAM if [0, udp].contains(&wanted.protocol) => {
                    self.datagrams.create(caller, wanted)
                }
                _ => Err(Errno::PROTONOSUPPORT),
            },
            _ => Err(Errno::AFNOSUPPORT),
        }
    }
}

fn pair(caller: &Caller<'_>, wanted: &Wanted) -> Reply {
    if wanted.family != AddressFamily::UNIX {
        return Err(Errno::OPNOTSUPP);
    }
    let (one, other) = socketpair(wanted.family, wanted.stream_kind(), wanted.own_flags(), None)?;
    let give = |socket| caller.give(socket, None, wanted.closes_on_exec()).map(i32::to_ne_bytes);
    caller.write(caller.word(3), [give(one)?, give(other)?].as_flattened()).and(DONE)
}
