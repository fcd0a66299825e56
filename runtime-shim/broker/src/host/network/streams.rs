//! Serves TCP and Unix stream sockets. The broker makes each, and connects or listens with its own copy.
//!
//! Then it closes the copy, so the data never passes through it and the socket cannot be connected again.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aee_plan::Protocol;
use rustix::fs::{OFlags, fcntl_getfl, fstat};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketAddrUnix, sockopt};
use rustix::process::Pid;

use super::accepted::ListenerAddresses;
use super::address::{Address, Binding, PortAllocator, any, in_family, is_inside, on_the_host, port_of};
use super::held::HeldSockets;
use super::listeners::mark_as_own;
use super::open_sockets::OpenSockets;
use super::{Routes, SocketArguments, SocketFile, tables};
use crate::caller::Caller;
use crate::procfs::magic_link_to;
use crate::{CONTINUE, DONE, Reply, errno, returns};

/// The most blocking `connect` calls at once. Each waits on a thread for room in a server's queue.
const MAX_WAITING: usize = 256;

/// The sandbox's stream sockets.
pub struct Streams {
    fresh: HeldSockets<FreshSocket>,
    names: OpenSockets<ShownAddresses>,
    ports: PortAllocator,
    routes: Arc<Routes>,
    accepted: ListenerAddresses,
    /// Each waiting thread holds a clone, so the reference count says how many there are.
    waiting: Arc<()>,
}

/// A socket that is neither connected nor listening yet.
#[derive(Clone)]
struct FreshSocket {
    socket: Arc<OwnedFd>,
    family: AddressFamily,
    bound: Option<Address>,
    /// The real port, if the kernel has chosen one already.
    reserved: u16,
    /// The socket's file, if it is bound to a path.
    file: Option<SocketFile>,
}

/// The addresses that the sandbox sees for a socket, where the real ones differ.
struct ShownAddresses {
    ipv6: bool,
    own: Option<Address>,
    peer: Option<Address>,
}

impl FreshSocket {
    fn is_ipv6(&self) -> bool {
        self.family == AddressFamily::INET6
    }

    fn binding(&self, address: SocketAddr) -> Binding {
        Binding { address, v6_only: self.is_ipv6() && sockopt::ipv6_v6only(&*self.socket) == Ok(true) }
    }
}

impl Streams {
    pub fn new(routes: Arc<Routes>, init: Pid) -> Result<Self, Errno> {
        Ok(Self {
            fresh: HeldSockets::new(init),
            names: OpenSockets::new()?,
            ports: PortAllocator::default(),
            routes,
            accepted: ListenerAddresses::default(),
            waiting: Arc::default(),
        })
    }

    pub fn create(&mut self, caller: &Caller<'_>, wanted: &SocketArguments) -> Reply {
        self.fresh.make_room()?;
        let socket = net::socket_with(wanted.family, wanted.kind, wanted.broker_flags(), None)?;
        if wanted.family != AddressFamily::UNIX {
            aee_sys::tie_to_loopback(socket.as_fd()).map_err(errno)?;
        }
        let inode = fstat(&socket)?.st_ino;
        let fd = caller.give(&socket, None, wanted.closes_on_exec())?;
        self.fresh.add(
            inode,
            FreshSocket {
                socket: Arc::new(socket),
                family: wanted.family,
                bound: None,
                reserved: 0,
                file: None,
            },
            (caller.call.thread, fd),
        );
        returns(fd as usize)
    }

    pub fn reply(&mut self, name: &str, caller: &Caller<'_>, inode: u64, file: Option<SocketFile>) -> Reply {
        match (name, self.fresh.get(inode).cloned()) {
            ("connect", Some(fresh)) => self.connect(caller, inode, fresh, file),
            ("connect", None) => Err(Errno::ISCONN),
            ("listen", Some(fresh)) => self.listen(inode, fresh, caller.int_arg(1)),
            ("listen", None) => {
                if self.routes.listeners().has_socket(inode) {
                    DONE
                } else {
                    Err(Errno::INVAL)
                }
            }
            ("bind", Some(fresh)) => self.bind(Address::from_call(caller)?, inode, fresh).and(DONE),
            ("getsockname", Some(fresh)) => {
                fresh.bound.as_ref().map_or(CONTINUE, |own| own.write_to_caller(caller, fresh.is_ipv6()))
            }
            ("getpeername", None) if has_lost_its_peer(caller) => Err(Errno::NOTCONN),
            ("getsockname" | "getpeername", None)
                if let Some(ShownAddresses { ipv6, own, peer }) = self.names.entries.get(&inode) =>
            {
                if name == "getsockname" { own } else { peer }
                    .as_ref()
                    .map_or(CONTINUE, |address| address.write_to_caller(caller, *ipv6))
            }
            ("getsockname", None) if let Some((own, ipv6)) = self.accepted.own_address(caller, inode) => {
                own.write_to_caller(caller, ipv6)
            }
            // None of the rest reaches anything by itself.
            _ => CONTINUE,
        }
    }

    pub fn unbound_unix_socket(&mut self, inode: u64) -> Option<Arc<OwnedFd>> {
        let fresh = self
            .fresh
            .get(inode)
            .filter(|fresh| fresh.family == AddressFamily::UNIX && fresh.bound.is_none())?;
        Some(Arc::clone(&fresh.socket))
    }

    /// Returns the sandbox's part of a table in /proc/net, whose whole text is `text`.
    pub fn filter_table(&mut self, table: &OsStr, text: &str) -> String {
        let own = self.fresh.all_open().into_iter().map(|(inode, _)| inode).collect();
        tables::filter_table(table, text, &own, &self.accepted)
    }

    pub fn note_bound(&mut self, inode: u64, name: Address, file: SocketFile) {
        if let Some(fresh) = self.fresh.get(inode) {
            fresh.bound = Some(name);
            fresh.file = Some(file);
        }
    }

    /// Binds to a port or an abstract name. Init binds a socket to a path itself, and passes on every other
    /// address.
    fn bind(&mut self, asked: Address, inode: u64, mut fresh: FreshSocket) -> Result<FreshSocket, Errno> {
        if fresh.bound.is_some() {
            return Err(Errno::INVAL);
        }
        let bound = match fresh.family {
            AddressFamily::UNIX => {
                let name = asked.as_abstract_name(inode)?;
                let is_bound = self
                    .fresh
                    .find_open(|other| (other.bound.as_ref() == Some(&name)).then_some(()))
                    .is_some();
                if is_bound || self.routes.listeners().real(&name).is_some() {
                    return Err(Errno::ADDRINUSE);
                }
                name
            }
            _ => {
                let address = asked.ip(fresh.is_ipv6())?;
                Address::Ip(self.bind_port(&mut fresh, address)?)
            }
        };
        fresh.bound = Some(bound);
        if let Some(held) = self.fresh.get(inode) {
            *held = fresh.clone();
        }
        Ok(fresh)
    }

    /// Returns the address that the socket is then bound to. For port 0 the kernel chooses, and its choice is
    /// shown as it is, unless the sandbox has asked for that port by its number already.
    fn bind_port(&mut self, fresh: &mut FreshSocket, mut address: SocketAddr) -> Result<SocketAddr, Errno> {
        if address.port() == 0 && is_inside(address.ip()) {
            net::bind(&*fresh.socket, &in_family((on_the_host(address.ip()), 0).into(), fresh.is_ipv6()))?;
            fresh.reserved = port_of(&*fresh.socket)?;
            let is_free = !self
                .routes
                .listeners()
                .collides(&fresh.socket, fresh.binding((address.ip(), fresh.reserved).into()));
            address.set_port(if is_free { fresh.reserved } else { 0 });
        } else if self.is_bound_by_another(fresh, address) {
            return Err(Errno::ADDRINUSE);
        }
        let is_taken = |wanted| self.routes.listeners().collides(&fresh.socket, wanted);
        self.ports.bind(fresh.binding(address), is_taken).map(|bound| bound.address)
    }

    fn is_bound_by_another(&mut self, fresh: &FreshSocket, address: SocketAddr) -> bool {
        let wanted = fresh.binding(address);
        let reuses =
            |socket: &OwnedFd| [sockopt::socket_reuseaddr(socket), sockopt::socket_reuseport(socket)];
        let collides = |other: &FreshSocket| {
            let own = other.binding(other.bound.as_ref()?.ip(true).ok()?);
            let is_shared = reuses(&fresh.socket)
                .into_iter()
                .zip(reuses(&other.socket))
                .any(|both| both == (Ok(true), Ok(true)));
            (own.overlaps(wanted) && !is_shared).then_some(())
        };
        self.fresh.find_open(collides).is_some()
    }

    fn listen(&mut self, inode: u64, mut fresh: FreshSocket, backlog: i32) -> Reply {
        let ipv6 = fresh.is_ipv6();
        if fresh.bound.is_none() && fresh.family != AddressFamily::UNIX {
            fresh = self.bind(Address::Ip((any(ipv6), 0).into()), inode, fresh)?;
        }
        let socket = (&*fresh.socket, inode);
        let own = fresh.bound.clone().ok_or(Errno::INVAL)?;
        match (&own, &fresh.file) {
            (Address::Ip(address), _) => self.routes.listeners().listen_on_port(
                socket,
                (fresh.binding(*address), ipv6),
                fresh.reserved,
                backlog,
            ),
            (Address::Abstract(name), _) => {
                self.routes.listeners().listen_on_name(socket, name.clone(), backlog)
            }
            (_, file) => self.routes.listeners().listen_on_file(
                socket,
                (own.clone(), file.as_ref().ok_or(Errno::INVAL)?),
                backlog,
            ),
        }?;
        self.fresh.remove(inode);
        self.accepted.note_listener(net::getsockname(&*fresh.socket)?, &own);
        self.names.add(&*fresh.socket, inode, ShownAddresses { ipv6, own: Some(own), peer: None }).and(DONE)
    }

    fn connect(
        &mut self,
        caller: &Caller<'_>,
        inode: u64,
        fresh: FreshSocket,
        file: Option<SocketFile>,
    ) -> Reply {
        let asked = Address::from_call(caller)?;
        let ipv6 = fresh.is_ipv6();
        let (peer, reply) = match (&asked, file) {
            _ if fresh.family != AddressFamily::UNIX => {
                let target = asked.target(ipv6)?;
                let is_real = !self.routes.leads_out(Protocol::Tcp, target)
                    && self.routes.listeners().real(&Address::Ip(target)) == Some(Address::Ip(target));
                ((!is_real).then_some(Address::Ip(target)), self.connect_tcp(caller, &fresh, target))
            }
            (Address::Path(_), file) => {
                let file = file.ok_or(Errno::NOENT)?;
                let peer = self.routes.listeners().name_of(&file);
                let real = SocketAddrUnix::new(magic_link_to(&*file.handle))?;
                if peer.is_none() && fresh.file.is_none() {
                    // The host's server sees this process as its peer. Autobind gives the socket a name, by
                    // which a control socket can tell that it is the sandbox's.
                    match net::bind(&*fresh.socket, &SocketAddrUnix::new_unnamed()) {
                        Ok(()) | Err(Errno::INVAL) => {}
                        Err(errno) => return Err(errno),
                    }
                }
                (peer, self.dial(caller, &fresh.socket, real.into(), Some(file)))
            }
            _ => {
                let Some(Address::Abstract(real)) = self.routes.listeners().real(&asked) else {
                    return Err(Errno::CONNREFUSED);
                };
                let real = SocketAddrUnix::new_abstract_name(&real)?;
                (Some(asked), self.dial(caller, &fresh.socket, real.into(), None))
            }
        };
        if matches!(reply, Ok(_) | Err(Errno::INPROGRESS)) {
            self.fresh.remove(inode);
            let own = match fresh.bound {
                Some(Address::Ip(own)) if own.ip().is_unspecified() => {
                    let real = SocketAddr::try_from(net::getsockname(&*fresh.socket)?)?;
                    let ip = Some(real.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
                    Some(Address::Ip(
                        (ip.unwrap_or(super::address::loopback(own.is_ipv6())), own.port()).into(),
                    ))
                }
                None if fresh.family == AddressFamily::UNIX => Some(Address::Abstract(Vec::new())),
                own => own,
            };
            self.names.add(&*fresh.socket, inode, ShownAddresses { ipv6, own, peer })?;
        }
        reply
    }

    fn connect_tcp(&mut self, caller: &Caller<'_>, fresh: &FreshSocket, target: SocketAddr) -> Reply {
        let ipv6 = fresh.is_ipv6();
        if self.routes.leads_out(Protocol::Tcp, target) {
            return self.routes.connect(&fresh.socket, ipv6, target).and(DONE);
        }
        let real = self.routes.listeners().real(&Address::Ip(target)).ok_or(Errno::CONNREFUSED)?.ip(ipv6)?;
        if let Some(Address::Ip(own)) = fresh.bound.as_ref().filter(|_| fresh.reserved == 0) {
            // The server sees the port that the client asked for, unless one of the host's programs has it.
            let bind =
                |port| net::bind(&*fresh.socket, &in_family((on_the_host(own.ip()), port).into(), ipv6));
            let _ = bind(own.port()).or_else(|_| bind(0));
        }
        mark_as_own(&fresh.socket, ipv6)?;
        self.dial(caller, &fresh.socket, in_family(real, ipv6).into(), None)
    }

    /// Connects the socket, on another thread if that may block. It keeps `file` open, since `to` may lead
    /// through it.
    fn dial(
        &self,
        caller: &Caller<'_>,
        socket: &Arc<OwnedFd>,
        to: SocketAddrAny,
        file: Option<SocketFile>,
    ) -> Reply {
        if fcntl_getfl(&**socket)?.contains(OFlags::NONBLOCK) {
            return net::connect(&**socket, &to).and(DONE);
        }
        if Arc::strong_count(&self.waiting) > MAX_WAITING {
            return Err(Errno::AGAIN);
        }
        let listener = Arc::clone(caller.listener);
        let call = caller.call;
        let socket = Arc::clone(socket);
        let waiting = Arc::clone(&self.waiting);
        let connect = move || {
            let reply = net::connect(&*socket, &to).and(DONE);
            drop((socket, file, waiting));
            Caller::new(&listener, call).answer(reply);
        };
        std::thread::Builder::new().spawn(connect).map(|_| None).map_err(errno)
    }
}

/// Returns whether the socket is no longer connected, as after a reset. Where a container's filter refuses
/// `pidfd_getfd`, it cannot tell, and returns false.
fn has_lost_its_peer(caller: &Caller<'_>) -> bool {
    caller.copy_of_descriptor(caller.int_arg(0)).is_ok_and(|socket| net::getpeername(socket).is_err())
}
