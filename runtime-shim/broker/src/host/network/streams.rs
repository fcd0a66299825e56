//! TCP and Unix sockets. The broker makes each, and connects or listens with its own copy.
//!
//! Then it lets go of the copy, so the data never passes through it and the socket cannot be connected again.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_plan::Protocol;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketAddrUnix, sockopt};
use rustix::process::Pid;

use super::address::{Address, Binding, Ports, any, in_family};
use super::held::Held;
use super::listeners::mark_as_own;
use super::roll::Roll;
use super::{Routes, Wanted};
use crate::caller::{CURRENT_DIRECTORY, Caller, place, through};
use crate::host::Writable;
use crate::{DONE, GO_ON, Reply, errno, returns};

/// Connections that wait, each on a thread, for room in a server's queue.
const MAX_WAITING: usize = 256;

pub struct Streams {
    fresh: Held<Fresh>,
    names: Roll<Names>,
    ports: Ports,
    routes: Arc<Routes>,
    /// The host's sockets that may be connected to.
    granted: HashSet<PathBuf>,
    writable: Writable,
    refused: Box<dyn Fn(&Path) + Send>,
    /// Each waiting thread holds a copy.
    waiting: Arc<()>,
}

/// Neither connected nor listening.
#[derive(Clone)]
struct Fresh {
    socket: Arc<OwnedFd>,
    family: AddressFamily,
    bound: Option<Address>,
}

/// What a socket's addresses seem to be, where the real ones differ.
struct Names {
    ipv6: bool,
    own: Option<Address>,
    peer: Option<Address>,
}

impl Fresh {
    fn is_ipv6(&self) -> bool {
        self.family == AddressFamily::INET6
    }

    fn binding(&self, address: SocketAddr) -> Binding {
        Binding { address, v6_only: self.is_ipv6() && sockopt::ipv6_v6only(&*self.socket) == Ok(true) }
    }
}

impl Streams {
    pub fn new(
        routes: Arc<Routes>,
        granted: &[PathBuf],
        writable: Writable,
        refused: Box<dyn Fn(&Path) + Send>,
        init: Pid,
    ) -> Result<Self, Errno> {
        let (granted, ports, waiting) = (granted.iter().cloned().collect(), Ports::default(), Arc::default());
        Ok(Self {
            fresh: Held::new(init),
            names: Roll::new()?,
            ports,
            routes,
            granted,
            writable,
            refused,
            waiting,
        })
    }

    pub fn create(&mut self, caller: &Caller<'_>, wanted: &Wanted) -> Reply {
        self.fresh.make_room()?;
        let socket = net::socket_with(wanted.family, wanted.stream_kind(), wanted.own_flags(), None)?;
        if wanted.family != AddressFamily::UNIX {
            aee_sys::tie_to_loopback(socket.as_fd()).map_err(errno)?;
        }
        let (inode, fd) = (fstat(&socket)?.st_ino, caller.give(&socket, None, wanted.closes_on_exec())?);
        self.fresh.add(
            inode,
            Fresh { socket: Arc::new(socket), family: wanted.family, bound: None },
            (caller.call.thread, fd),
        );
        returns(fd as usize)
    }

    pub fn reply(&mut self, name: &str, caller: &Caller<'_>, inode: u64) -> Reply {
        match (name, self.fresh.get(inode).cloned()) {
            ("connect", Some(fresh)) => self.connect(caller, inode, fresh),
            ("connect", None) => Err(Errno::ISCONN),
            ("listen", Some(fresh)) => self.listen(inode, fresh, caller.int(1)),
            ("listen", None) => {
                if self.routes.listeners().has_socket(inode) {
                    DONE
                } else {
                    Err(Errno::INVAL)
                }
            }
            ("bind", Some(fresh)) => self.bind(caller, inode, &fresh),
            ("getsockname", Some(fresh)) => {
                fresh.bound.as_ref().map_or(GO_ON, |own| own.tell(caller, fresh.is_ipv6()))
            }
            ("getsockname" | "getpeername", None)
                if let Some(Names { ipv6, own, peer }) = self.names.entries.get(&inode) =>
            {
                if name == "getsockname" { own } else { peer }
                    .as_ref()
                    .map_or(GO_ON, |address| address.tell(caller, *ipv6))
            }
            // None of the rest reaches anything by itself.
            _ => GO_ON,
        }
    }

    pub fn unbound_unix_socket(&mut self, inode: u64) -> Option<Arc<OwnedFd>> {
        let fresh = self
            .fresh
            .get(inode)
            .filter(|fresh| fresh.family == AddressFamily::UNIX && fresh.bound.is_none())?;
        Some(Arc::clone(&fresh.socket))
    }

    fn bind(&mut self, caller: &Caller<'_>, inode: u64, fresh: &Fresh) -> Reply {
        let bound = match (Address::of(caller)?, fresh.family) {
            _ if fresh.bound.is_some() => return Err(Errno::INVAL),
            // Landlock decides where the file may be made. Where a rule narrows that, the caller has no such right at all.
            (Address::Path(_), AddressFamily::UNIX) => return GO_ON,
            (Address::Abstract(name), AddressFamily::UNIX) if name.is_empty() => {
                Address::Abstract(format!("\0{inode:x}").into())
            }
            (name @ Address::Abstract(_), AddressFamily::UNIX)
                if self.routes.listeners().real(&name).is_some() =>
            {
                return Err(Errno::ADDRINUSE);
            }
            (name @ Address::Abstract(_), AddressFamily::UNIX) => name,
            (_, AddressFamily::UNIX) => return Err(Errno::INVAL),
            (address, _) => Address::Ip(self.claim(fresh, address.ip(fresh.is_ipv6())?)?),
        };
        self.fresh.get(inode).into_iter().for_each(|fresh| fresh.bound = Some(bound.clone()));
        DONE
    }

    fn claim(&mut self, fresh: &Fresh, address: SocketAddr) -> Result<SocketAddr, Errno> {
        let is_taken = |wanted| self.routes.listeners().collides(&fresh.socket, wanted);
        self.ports.bind(fresh.binding(address), is_taken).map(|bound| bound.address)
    }

    fn listen(&mut self, inode: u64, fresh: Fresh, backlog: i32) -> Reply {
        let (socket, ipv6) = ((&*fresh.socket, inode), fresh.is_ipv6());
        let own = match &fresh.bound {
            None if fresh.family != AddressFamily::UNIX => {
                Some(Address::Ip(self.claim(&fresh, (any(ipv6), 0).into())?))
            }
            bound => bound.clone(),
        };
        match &own {
            Some(Address::Ip(address)) => {
                self.routes.listeners().listen_on_port(socket, ipv6, fresh.binding(*address), backlog)
            }
            Some(Address::Abstract(name)) => {
                self.routes.listeners().listen_on_name(socket, name.clone(), backlog)
            }
            _ => self.routes.listeners().listen_on_file(socket, backlog),
        }?;
        self.fresh.remove(inode);
        self.names.add(&*fresh.socket, inode, Names { ipv6, own, peer: None }).and(DONE)
    }

    fn connect(&mut self, caller: &Caller<'_>, inode: u64, fresh: Fresh) -> Reply {
        let (asked, ipv6) = (Address::of(caller)?, fresh.is_ipv6());
        let (peer, reply) = if fresh.family == AddressFamily::UNIX {
            let (real, file) = self.unix_target(caller, &asked)?;
            (Some(asked).filter(|_| file.is_none()), self.dial(caller, &fresh.socket, real.into(), file))
        } else {
            let target = asked.target(ipv6)?;
            let reply = if self.routes.leads_out(Protocol::Tcp, target) {
                self.routes.connect(&fresh.socket, ipv6, target).and(DONE)
            } else {
                let real =
                    self.routes.listeners().real(&Address::Ip(target)).ok_or(Errno::CONNREFUSED)?.ip(ipv6)?;
                mark_as_own(&fresh.socket, ipv6)?;
                self.dial(caller, &fresh.socket, in_family(real, ipv6).into(), None)
            };
            (Some(Address::Ip(target)), reply)
        };
        if matches!(reply, Ok(_) | Err(Errno::INPROGRESS)) {
            self.fresh.remove(inode);
            self.names.add(&*fresh.socket, inode, Names { ipv6, own: None, peer })?;
        }
        reply
    }

    /// The address holds only while the handle that comes with it is open.
    fn unix_target(
        &self,
        caller: &Caller<'_>,
        asked: &Address,
    ) -> Result<(SocketAddrUnix, Option<OwnedFd>), Errno> {
        let Address::Path(path) = asked else {
            let Some(Address::Abstract(real)) = self.routes.listeners().real(asked) else {
                return Err(Errno::CONNREFUSED);
            };
            return Ok((SocketAddrUnix::new_abstract_name(&real)?, None));
        };
        let file = caller.find(CURRENT_DIRECTORY, path, true)?;
        let (found, place) = (fstat(&file)?, place(&file)?);
        let (is_socket, may_be_own) =
            (FileType::from_raw_mode(found.st_mode) == FileType::Socket, (self.writable)(&place));
        if is_socket
            && (self.granted.contains(&place)
                || (may_be_own && self.routes.listeners().has_file(found.st_ino)))
        {
            return Ok((SocketAddrUnix::new(through(&file))?, Some(file)));
        }
        // Programs take this to mean that their own server has gone, and start another.
        if may_be_own || !is_socket {
            return Err(Errno::CONNREFUSED);
        }
        (self.refused)(&place);
        Err(Errno::ACCESS)
    }

    fn dial(
        &self,
        caller: &Caller<'_>,
        socket: &Arc<OwnedFd>,
        to: SocketAddrAny,
        file: Option<OwnedFd>,
    ) -> Reply {
        if fcntl_getfl(&**socket)?.contains(OFlags::NONBLOCK) {
            return net::connect(&**socket, &to).and(DONE);
        }
        if Arc::strong_count(&self.waiting) > MAX_WAITING {
            return Err(Errno::AGAIN);
        }
        let (listener, call, socket, waiting) =
            (Arc::clone(caller.listener), caller.call, Arc::clone(socket), Arc::clone(&self.waiting));
        let connect = move || {
            let reply = net::connect(&*socket, &to).and(DONE);
            drop((socket, file, waiting));
            Caller::new(&listener, call).answer(reply);
        };
        std::thread::Builder::new().spawn(connect).map(|_| None).map_err(errno)
    }
}
