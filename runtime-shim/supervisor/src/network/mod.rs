//! Joins the gateway, and the eBPF programs of direct mode, to the sandbox, the terminal and the audit log.
//!
//! The gateway's thread and runtime start when the first packet arrives, so a
//! command that uses no network pays for neither.

mod callers;
mod direct;
mod record;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aee_confine::{Channel, Socket};
use aee_direct::Flows;
use aee_gateway::{Event, Gateway, Inspection, Sockets};
use aee_layout::Unenforced;
use aee_plan::{Caller, LOCALHOST, Network, Plan, Protocol};
use rustix::io::Errno;
use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst};
use rustix::process::{Pid, Resource, getrlimit, setrlimit};

use self::callers::Callers;
pub use self::callers::Programs;
pub use self::direct::{KernelLog, attach};
pub use self::record::Recorder;

#[derive(Default)]
pub struct Endpoints {
    sockets: Sockets,
    way: Way,
    pub inspection: Option<Inspection>,
    pub programs: Programs,
}

/// What sends the sandbox's traffic to the gateway, and so knows where it was going.
enum Way {
    /// nftables, with the socket that asks it.
    Redirected(Option<OwnedFd>),
    Direct(Flows),
}

impl Default for Way {
    fn default() -> Self {
        Self::Redirected(None)
    }
}

impl Endpoints {
    /// Opens the `listen` ports on the host's loopback.
    pub fn listen(network: &Network, unenforced: &mut Vec<Unenforced>) -> Self {
        let mut endpoints = Self::default();
        for (port, origin) in network.listening() {
            let no_such_family = |error: &io::Error| {
                matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
            };
            let bound = LOCALHOST.into_iter().map(|address| (address, TcpListener::bind((address, port))));
            let bound = bound
                .filter(|(address, bound)| address.is_ipv4() || !bound.as_ref().is_err_and(no_such_family));
            match bound.map(|(_, bound)| Ok((bound?, origin.clone()))).collect::<io::Result<Vec<_>>>() {
                Ok(listeners) => endpoints.sockets.inbound.extend(listeners),
                Err(error) => {
                    let reason = format!(
                        "cannot listen on the host's port {port}: {error}; choose one that is free and above 1023"
                    );
                    unenforced.push(Unenforced { origin: origin.clone(), reason });
                }
            }
        }
        endpoints
    }

    pub fn adopt(&mut self, sockets: impl Iterator<Item = (Socket, OwnedFd)>) {
        for (kind, socket) in sockets {
            match kind {
                Socket::Dns => self.sockets.dns.push(socket.into()),
                Socket::Listener(Protocol::Tcp) => self.sockets.tcp.push(socket.into()),
                Socket::Listener(Protocol::Udp) => self.sockets.udp.push(socket.into()),
                Socket::Netfilter => self.way = Way::Redirected(Some(socket)),
            }
        }
    }

    /// When one of these can be read, the gateway is needed.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let Sockets { dns, tcp, udp, inbound } = &self.sockets;
        dns.iter()
            .chain(udp)
            .map(AsFd::as_fd)
            .chain(tcp.iter().chain(inbound.iter().map(|(listener, _)| listener)).map(AsFd::as_fd))
    }

    pub fn start(
        self,
        plan: &Plan,
        (pid, init): (Pid, Channel),
        recorder: Arc<Recorder>,
    ) -> io::Result<Gateway> {
        // Each connection takes two descriptors. The command has already inherited the caller's limit.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, rustix::process::Rlimit { current: limit.maximum, ..limit });
        let callers = self.programs.among(pid).map(Mutex::new);
        Gateway::start(
            plan,
            self.inspection,
            self.sockets,
            Arc::new(Link { way: self.way, init: Mutex::new(init), callers, recorder }),
        )
    }
}

struct Link {
    way: Way,
    init: Mutex<Channel>,
    callers: Option<Mutex<Callers>>,
    recorder: Arc<Recorder>,
}

impl aee_gateway::Supervisor for Link {
    fn record(&self, event: &Event<'_>) -> bool {
        self.recorder.record(event)
    }

    fn is_rehearsal(&self) -> bool {
        self.recorder.rehearsal
    }

    fn tcp_target(
        &self,
        stream: BorrowedFd<'_>,
        gateway: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SocketAddr> {
        match &self.way {
            Way::Direct(flows) => flows.target(Protocol::Tcp, gateway, peer),
            Way::Redirected(_) if gateway.is_ipv4() => Ok(ip_original_dst(stream)?.into()),
            Way::Redirected(_) => Ok(ipv6_original_dst(stream)?.into()),
        }
    }

    fn udp_target(&self, gateway: SocketAddr, peer: SocketAddr) -> io::Result<SocketAddr> {
        let netfilter = match &self.way {
            Way::Direct(flows) => return flows.target(Protocol::Udp, gateway, peer),
            Way::Redirected(netfilter) => netfilter.as_ref().ok_or(Errno::BADF)?,
        };
        aee_confine::original_udp_target(netfilter.as_fd(), gateway, peer).inspect_err(|error| {
            self.recorder.notices.say(format!(
                "dropped a datagram, since the kernel cannot say where it was going: {error}; UDP needs nf_conntrack_netlink"
            ));
        })
    }

    fn caller(&self, peer: SocketAddr, ends: [SocketAddr; 2]) -> Option<Caller> {
        self.callers.as_ref()?.lock().ok()?.identify(peer, ends)
    }

    fn socket_inside(&self, ipv6: bool) -> io::Result<OwnedFd> {
        let init = self.init.lock().map_err(|_| Errno::BADF)?;
        init.send(&ipv6, &[])?;
        let ((), mut sockets) = init.receive()?;
        Ok(sockets.pop().ok_or(Errno::AFNOSUPPORT)?)
    }
}
