//! Emulates a network namespace on the host's network: the sandbox's loopback is private, and all else leads
//! to the gateway.
//!
//! The broker makes every socket. `streams` serves TCP and Unix streams, whose data never passes through it,
//! and `datagrams` serves the rest.

mod accepted;
mod address;
mod datagrams;
mod held;
mod listeners;
mod open_sockets;
mod routes;
mod shortcuts;
mod socket_options;
mod streams;
mod tables;

use std::ffi::OsStr;
use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aee_sys::Notifications;
use rustix::fs::{Mode, fchmod, fstat};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::Pid;

use self::address::Address;
use self::datagrams::{BlockedTransfers, Datagrams};
pub use self::datagrams::{FIONREAD, is_stand_in};
pub use self::routes::Routes;
use self::shortcuts::DATAGRAM_PAIR;
pub use self::shortcuts::without_forwarding;
use self::streams::Streams;
use crate::caller::Caller;
use crate::{CONTINUE, DONE, Reply, errno};

/// Datagram sockets get descriptors in this range while one is free. There a plain `read` or `write` waits
/// for the broker too, so it can fail as it would on a real socket. These are the highest numbers that
/// `select` takes.
pub const STAND_INS: Range<i32> = 960..1024;

/// The bits of `socket`'s second argument that hold the type. The rest are flags.
const SOCK_TYPE_MASK: u32 = 0xf;
const IPPROTO_TCP: i32 = 6;
const IPPROTO_UDP: i32 = 17;

/// A Unix socket's file that init has found for a caller.
#[derive(Clone)]
pub struct SocketFile {
    handle: Arc<OwnedFd>,
    /// The file's device and inode.
    id: (u64, u64),
}

impl SocketFile {
    pub fn new(handle: OwnedFd) -> Result<Self, Errno> {
        fstat(&handle).map(|found| Self { handle: Arc::new(handle), id: (found.st_dev, found.st_ino) })
    }
}

impl PartialEq for SocketFile {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// All the sockets of one sandbox.
pub struct Network {
    streams: Streams,
    datagrams: Datagrams,
    waiting: BlockedTransfers,
}

/// The arguments of `socket`.
struct SocketArguments {
    family: AddressFamily,
    kind: SocketType,
    flags: SocketFlags,
    protocol: i32,
}

impl SocketArguments {
    fn from_call(caller: &Caller<'_>) -> Result<Self, Errno> {
        let family = u16::try_from(caller.int_arg(0)).map_err(|_| Errno::AFNOSUPPORT)?;
        let kind = caller.arg(1) as u32;
        let family = AddressFamily::from_raw(family);
        let flags = SocketFlags::from_bits_retain(kind & !SOCK_TYPE_MASK);
        Ok(Self {
            family,
            kind: SocketType::from_raw(kind & SOCK_TYPE_MASK),
            flags,
            protocol: caller.int_arg(2),
        })
    }

    fn broker_flags(&self) -> SocketFlags {
        self.flags | SocketFlags::CLOEXEC
    }

    fn closes_on_exec(&self) -> bool {
        self.flags.contains(SocketFlags::CLOEXEC)
    }
}

impl Network {
    pub fn new(routes: Arc<Routes>, init: Pid) -> Result<Self, Errno> {
        let streams = Streams::new(Arc::clone(&routes), init)?;
        Ok(Self { streams, datagrams: Datagrams::new(routes, init)?, waiting: BlockedTransfers::default() })
    }

    /// Returns what to wait on, and for how long at most, before `pump`.
    pub fn interest(&self) -> (BorrowedFd<'_>, Option<Duration>) {
        (self.datagrams.as_fd(), self.waiting.tick(&self.datagrams))
    }

    pub fn pump(&mut self, listener: &Arc<Notifications>) {
        self.datagrams.pump();
        self.waiting.retry(listener, &mut self.datagrams);
    }

    /// Serves a call on a socket, and returns `None` for any other. `file` is what the call's address names,
    /// if that is a path.
    pub fn reply(&mut self, name: &str, caller: &Caller<'_>, file: Option<SocketFile>) -> Option<Reply> {
        Some(match name {
            "socket" => SocketArguments::from_call(caller).and_then(|wanted| self.create(caller, &wanted)),
            "socketpair" => SocketArguments::from_call(caller).and_then(|wanted| pair(caller, &wanted)),
            "sendto" | "sendmsg" | "sendmmsg" | "recvfrom" | "recvmsg" | "recvmmsg" | "read" | "write" => {
                match caller.socket_inode() {
                    Ok(inode) if self.datagrams.has(inode) => {
                        self.waiting.start(caller, inode, file, &mut self.datagrams)
                    }
                    _ => CONTINUE,
                }
            }
            "connect" | "bind" | "listen" | "getsockname" | "getpeername" | "getsockopt" | "setsockopt"
            | "ioctl" => {
                match caller.socket_inode() {
                    Ok(inode) if self.datagrams.has(inode) => self.datagrams.reply(name, caller, inode, file),
                    // Init took it for a stand-in, and so has not looked at the option.
                    Ok(_) if name == "setsockopt" => Err(Errno::NOPROTOOPT),
                    Ok(inode) => self.streams.reply(name, caller, inode, file),
                    Err(errno) => Err(errno),
                }
            }
            _ => return None,
        })
    }

    /// Returns the socket that the call's first argument names, for init to bind to a path.
    pub fn unbound_unix_socket(&mut self, caller: &Caller<'_>) -> Option<Arc<OwnedFd>> {
        let inode = caller.socket_inode().ok()?;
        self.streams.unbound_unix_socket(inode).or_else(|| self.datagrams.unbound_unix_twin(inode))
    }

    /// Answers an open of a table in /proc/net with the sandbox's part of it. Init has opened it as `file`.
    pub fn give_table(
        &mut self,
        caller: &Caller<'_>,
        table: &OsStr,
        file: OwnedFd,
        close_on_exec: bool,
    ) -> Reply {
        let mut bytes = Vec::new();
        std::fs::File::from(file).read_to_end(&mut bytes).map_err(errno)?;
        caller.answer_with_text(
            &self.streams.filter_table(table, &String::from_utf8_lossy(&bytes)),
            close_on_exec,
        )
    }

    /// Notes that init has bound the socket with the inode `real` to a path.
    pub fn note_bound(&mut self, real: u64, name: PathBuf, file: SocketFile) {
        self.streams.note_bound(real, Address::Path(name.clone()), file.clone());
        self.datagrams.note_bound(real, Address::Path(name), file);
    }

    fn create(&mut self, caller: &Caller<'_>, wanted: &SocketArguments) -> Reply {
        match (wanted.family, wanted.kind) {
            (AddressFamily::UNIX, SocketType::STREAM | SocketType::SEQPACKET) => {
                self.streams.create(caller, wanted)
            }
            (AddressFamily::UNIX, SocketType::DGRAM | SocketType::RAW) => {
                self.datagrams.create(caller, wanted)
            }
            (AddressFamily::UNIX, _) => Err(Errno::SOCKTNOSUPPORT),
            (AddressFamily::INET | AddressFamily::INET6, kind) => match kind {
                SocketType::STREAM if [0, IPPROTO_TCP].contains(&wanted.protocol) => {
                    self.streams.create(caller, wanted)
                }
                SocketType::DGRAM if [0, IPPROTO_UDP].contains(&wanted.protocol) => {
                    self.datagrams.create(caller, wanted)
                }
                _ => Err(Errno::PROTONOSUPPORT),
            },
            _ => Err(Errno::AFNOSUPPORT),
        }
    }
}

/// Serves a `socketpair` of datagram sockets, which could send to any of the host's. The caller gets
/// `SOCK_SEQPACKET`, which keeps messages apart too, and cannot.
fn pair(caller: &Caller<'_>, wanted: &SocketArguments) -> Reply {
    if wanted.family != AddressFamily::UNIX {
        return Err(Errno::OPNOTSUPP);
    }
    if ![SocketType::DGRAM, SocketType::RAW].contains(&wanted.kind) {
        return Err(Errno::SOCKTNOSUPPORT);
    }
    let (one, other) = socketpair(wanted.family, SocketType::SEQPACKET, wanted.broker_flags(), None)?;
    let give = |socket: OwnedFd| {
        fchmod(&socket, Mode::RWXU | Mode::RWXG | Mode::RWXO | DATAGRAM_PAIR)?;
        caller.give(socket, None, wanted.closes_on_exec()).map(i32::to_ne_bytes)
    };
    caller.write(caller.arg(3), [give(one)?, give(other)?].as_flattened()).and(DONE)
}

/// Returns the column that holds a socket's inode, if the file of this name in /proc/net lists sockets.
pub fn inode_column(table: &OsStr) -> Option<usize> {
    match table.to_str()?.trim_end_matches('6') {
        "unix" => Some(6),
        "packet" => Some(8),
        "tcp" | "udp" | "udplite" | "raw" | "icmp" | "netlink" => Some(9),
        _ => None,
    }
}
