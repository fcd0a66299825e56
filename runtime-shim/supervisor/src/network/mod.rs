//! Joins the gateway, and the eBPF programs of direct mode, to the sandbox, the terminal and the audit log.
//!
//! The gateway's thread and runtime start when the first packet arrives, so a
//! command that uses no network pays for neither.

mod callers;
mod direct;
mod link;
mod ports;
mod record;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aee_broker::Routes;
use aee_confine::{Channel, GatewaySocket};
use aee_files::Unenforced;
use aee_gateway::{Gateway, InboundPort, Inspection, Sockets};
use aee_plan::{Origin, Plan, Protocol};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, setrlimit};

pub use self::callers::NamedPrograms;
pub use self::direct::{AttachedEbpf, RunningEbpf, attach};
use self::link::{GatewayLink, Redirection};
pub use self::record::{Recorder, history_error_notice};

/// What the gateway is started with. It is gathered while the sandbox is prepared and built.
#[derive(Default)]
pub struct GatewaySetup {
    sockets: Sockets,
    redirection: Redirection,
    pub inspection: Option<Inspection>,
    pub programs: NamedPrograms,
}

impl GatewaySetup {
    /// Opens the `listen` ports on the host's loopback. The rule of a port that cannot be opened is added to
    /// `unenforced`. With `may_move`, a port that is taken gets another on the host's side.
    pub fn listen(ports: BTreeMap<u16, &Origin>, may_move: bool, unenforced: &mut Vec<Unenforced>) -> Self {
        let mut gateway_setup = Self::default();
        for (port, origin) in ports {
            match ports::open(port, may_move) {
                Ok(listeners) => {
                    let leading_inside = listeners.into_iter().map(|listener| InboundPort { listener, port });
                    gateway_setup.sockets.inbound.extend(leading_inside);
                }
                Err(error) => {
                    let reason = format!(
                        "cannot listen on the host's port {port}: {error}; choose one that is free and above 1023"
                    );
                    unenforced.push(Unenforced { origin: origin.clone(), reason });
                }
            }
        }
        gateway_setup
    }

    /// Returns the host's port for each `listen` port that is open.
    pub fn host_ports(&self) -> BTreeMap<u16, u16> {
        let pair = |open: &InboundPort| Some((open.port, open.listener.local_addr().ok()?.port()));
        self.sockets.inbound.iter().filter_map(pair).collect()
    }

    /// Takes the sockets that init has opened in the sandbox's network namespace.
    pub fn adopt(&mut self, sockets: impl Iterator<Item = (GatewaySocket, OwnedFd)>) {
        for (kind, socket) in sockets {
            match kind {
                GatewaySocket::Dns => self.sockets.dns.push(socket.into()),
                GatewaySocket::Listener(Protocol::Tcp) => self.sockets.tcp.push(socket.into()),
                GatewaySocket::Listener(Protocol::Udp) => self.sockets.udp.push(socket.into()),
                GatewaySocket::Netfilter => {
                    self.redirection = Redirection::Nftables(Some(Mutex::new(socket)))
                }
            }
        }
    }

    /// Opens the gateway's sockets on the host, in place of any that a failed attempt with namespaces has
    /// left.
    pub fn open_for_landlock_only(&mut self, network: &aee_plan::Network) -> io::Result<Arc<Routes>> {
        let (routes, (tcp, udp, dns)) = Routes::open(network.host_loopback())?;
        let routes = Arc::new(routes);
        self.sockets.tcp = vec![tcp];
        self.sockets.udp = vec![udp];
        self.sockets.dns = vec![dns];
        self.redirection = Redirection::Broker(Arc::clone(&routes));
        Ok(routes)
    }

    /// Returns the gateway's sockets. When one becomes readable, the gateway is needed.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let Sockets { dns, tcp, udp, inbound } = &self.sockets;
        let listeners = tcp.iter().chain(inbound.iter().map(|open| &open.listener));
        dns.iter().chain(udp).map(AsFd::as_fd).chain(listeners.map(AsFd::as_fd))
    }

    /// Starts the gateway. `pid` is init's, and `init` is the channel over which it makes sockets on request.
    pub fn start(
        self,
        plan: &Plan,
        pid: Pid,
        init: Channel,
        recorder: Arc<Recorder>,
    ) -> io::Result<RunningGateway> {
        raise_descriptor_limit();
        let tcp = self.sockets.tcp.iter().map(|socket| Ok((Protocol::Tcp, socket.local_addr()?)));
        let udp = self.sockets.udp.iter().map(|socket| Ok((Protocol::Udp, socket.local_addr()?)));
        let addresses = tcp.chain(udp).collect::<io::Result<_>>()?;

        let callers = Mutex::new(self.programs.into_finder(pid));
        let link = Arc::new(GatewayLink {
            redirection: self.redirection,
            init: Mutex::new(init),
            callers,
            labeller: recorder.labeller(),
            recorder,
        });
        let gateway = Gateway::start(plan, self.inspection, self.sockets, Arc::clone(&link) as _)?;
        Ok(RunningGateway { gateway, link, addresses, init: pid })
    }
}

/// Raises the soft limit on open files, since each connection takes two. Call it once the command has
/// inherited the caller's limit.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, rustix::process::Rlimit { current: limit.maximum, ..limit });
}

/// A gateway that has started, with what a reload needs to change it.
pub struct RunningGateway {
    pub gateway: Gateway,

    link: Arc<GatewayLink>,
    /// The addresses of the gateway's sockets, to which nftables redirects.
    addresses: Vec<(Protocol, std::net::SocketAddr)>,
    init: Pid,
}

impl RunningGateway {
    /// Redirects to the gateway the parts of loopback that `plan` opens. That alone lets nothing out.
    pub fn redirect(&self, plan: &Plan) -> io::Result<()> {
        if let Redirection::Broker(routes) = &self.link.redirection {
            routes.open_loopback(plan.network.host_loopback());
        }
        let Redirection::Nftables(Some(netfilter)) = &self.link.redirection else { return Ok(()) };
        let netfilter = netfilter.lock().map_err(|_| Errno::BADF)?;
        aee_confine::redirect_loopback(netfilter.as_fd(), &plan.network.host_loopback(), &self.addresses)
    }

    /// Puts `plan` in force. `more` holds the programs that it names, and its new `listen` ports.
    pub fn reload(&self, plan: &Plan, more: GatewaySetup) -> io::Result<()> {
        *self.link.callers.lock().map_err(|_| Errno::BADF)? = more.programs.into_finder(self.init);
        self.link.recorder.set_rules(&plan.network);
        self.gateway.reload(plan.clone(), more.sockets.inbound)
    }
}
