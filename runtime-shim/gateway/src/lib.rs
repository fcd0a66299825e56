//! The sandbox's only way to the network.
//!
//! The gateway runs outside the sandbox and holds sockets that were made inside it.
//! It answers every name with a made-up address, so it learns the name and the port
//! together when a connection arrives, and only an allowed name is ever resolved.
//! A `connect` is relayed as it is. A host with any other rule is served by `inspect`.

mod a2a;
mod authority;
mod cache;
mod dial;
mod dns;
mod git;
mod graphql;
mod inbound;
mod inspect;
mod json;
mod location;
mod mcp;
mod model;
mod names;
mod proxy;
mod registry;
mod relay;
mod rpc;
mod secret;
mod tcp;
mod udp;
mod upload;

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use aee_plan::{Caller, Dial, Origin, Plan, Quota, Resource, Route, Table, Verdict};
use tokio::sync::{Semaphore, mpsc, watch};

pub use crate::authority::Authority;
use crate::inspect::Inspector;
pub use crate::inspect::{Inspection, Lockfile};
pub use crate::mcp::stdio::{McpRelay, McpServer};
use crate::model::Budget;
use crate::names::Names;
pub use crate::secret::{MAX_SECRET_BYTES, Secret, Secrets};
use crate::upload::Upload;

/// TCP connections and UDP flows at once, of each kind.
const MAX_CONNECTIONS: usize = 4096;
/// How long data that the command sent just before it ended has to get out.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// Cedar and the GraphQL parser recurse once for each level of nesting. Only what is used takes memory.
const STACK_BYTES: usize = 64 << 20;

/// What the gateway needs from the supervisor.
pub trait Supervisor: Send + Sync {
    /// Returns false if the event could not be recorded. The request is then refused.
    fn record(&self, event: &Event<'_>) -> bool;
    /// Whether to decide only, and neither resolve nor dial.
    fn is_rehearsal(&self) -> bool;
    /// Where a connection that arrived at the gateway was going.
    fn tcp_target(
        &self,
        stream: BorrowedFd<'_>,
        gateway: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SocketAddr>;
    fn udp_target(&self, gateway: SocketAddr, peer: SocketAddr) -> io::Result<SocketAddr>;
    /// The program whose socket leads from `peer` to one of `ends`. `None` also where no rule has a `by`.
    fn caller(&self, peer: SocketAddr, ends: [SocketAddr; 2]) -> Option<Caller>;
    /// An unconnected TCP socket of the sandbox's network.
    fn socket_inside(&self, ipv6: bool) -> io::Result<OwnedFd>;
}

pub enum Event<'a> {
    Decided(Dial<'a>, Verdict<'a>),
    /// The client dialled one name and asked TLS for another, or for none that we could read.
    WrongServerName(Dial<'a>, Option<&'a str>),
    /// Allowed, but the host could not make the connection.
    Unreachable(Dial<'a>, &'a io::Error),
    Inbound {
        port: u16,
        peer: SocketAddr,
        origin: &'a Origin,
    },
    /// For a reason that no rule could lift.
    Refused(Dial<'a>, &'a str),
    Request(Judged<'a>),
    /// One part of a message to or from a server that `aee-shim mcp` runs. With no refusal, it is allowed.
    Message {
        server: &'a str,
        request: &'a str,
        rule: Option<&'a Origin>,
        refusal: Option<&'a str>,
    },
    /// Something was not sent, for `limit upload` or `limit tokens`.
    OverLimit(Quota, &'a Origin),
    Notice(String),
}

/// One part of an inspected request, and its verdict.
#[derive(Clone, Copy)]
pub struct Judged<'a> {
    pub dial: Dial<'a>,
    pub method: &'a str,
    /// Without the query.
    pub url: &'a str,
    /// As a policy spells it.
    pub request: &'a str,
    pub rule: Option<&'a Origin>,
    /// `None` if it is allowed.
    pub refusal: Option<&'a str>,
    /// The user need not hear of the refusal.
    pub quiet: bool,
    /// The name of the one that goes with it.
    pub secret: Option<&'a str>,
}

impl<'a> Judged<'a> {
    /// Allowed, by no rule and with no secret.
    fn new(
        connection: &'a inspect::Connection,
        method: &'a http::Method,
        url: &'a str,
        request: &'a str,
    ) -> Self {
        let (dial, method) = (connection.target.dial(), method.as_str());
        Self { dial, method, url, request, rule: None, refusal: None, quiet: false, secret: None }
    }
}

#[derive(Default)]
pub struct Sockets {
    pub dns: Vec<UdpSocket>,
    pub tcp: Vec<TcpListener>,
    pub udp: Vec<UdpSocket>,
    /// On the host's loopback, each for the same port inside.
    pub inbound: Vec<(TcpListener, Origin)>,
}

pub struct Gateway {
    thread: JoinHandle<()>,
    closing: watch::Sender<bool>,
}

struct Shared {
    table: Table,
    /// With the hosts of inspected rules as well, for the gateway's own connections.
    gates: LazyLock<Table, Box<dyn FnOnce() -> Table + Send>>,
    inspector: Option<Arc<Inspector>>,
    upload: Option<Upload>,
    budget: Option<Budget>,
    names: Mutex<Names>,
    proxy: proxy::Proxy,
    supervisor: Arc<dyn Supervisor>,
}

/// What each task holds. The gateway does not finish while a task that is still sending has one.
#[derive(Clone)]
struct Context {
    shared: Arc<Shared>,
    closing: watch::Receiver<bool>,
    _busy: mpsc::Sender<()>,
}

impl Context {
    /// Ends once the sandbox is gone.
    async fn closed(&self) {
        let _ = self.closing.clone().wait_for(|closing| *closing).await;
    }
}

impl Gateway {
    pub fn start(
        plan: &Plan,
        inspection: Option<Inspection>,
        sockets: Sockets,
        supervisor: Arc<dyn Supervisor>,
    ) -> io::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(32).build()?;
        let ((closing, closed), (busy, mut idle)) = (watch::channel(false), mpsc::channel(1));
        let network = &plan.network;
        let gates: Vec<_> = network
            .connect
            .iter()
            .filter(|_| inspection.is_some())
            .cloned()
            .chain(network.gates())
            .chain(network.routes.iter().map(Route::gate))
            .collect();
        if inspection.is_none() && !network.inspect.is_empty() {
            return Err(io::Error::other("inspected rules have no certificate authority"));
        }
        let shared = Shared {
            table: Table::new(network.connect.clone()),
            gates: LazyLock::new(Box::new(|| Table::new(gates))),
            inspector: inspection.map(|inspection| Arc::new(Inspector::new(network, inspection))),
            upload: plan.limit(Resource::Upload).map(Upload::new),
            budget: plan.limit(Resource::Tokens).map(Budget::new),
            names: Mutex::default(),
            proxy: proxy::Proxy::from_env(),
            supervisor,
        };
        let context = Context { shared: Arc::new(shared), closing: closed.clone(), _busy: busy };
        {
            let _entered = runtime.enter();
            let limit = || Arc::new(Semaphore::new(MAX_CONNECTIONS));
            for socket in sockets.dns {
                runtime.spawn(dns::serve(udp::nonblocking(socket)?, Arc::clone(&context.shared)));
            }
            for socket in sockets.udp {
                runtime.spawn(udp::serve(udp::nonblocking(socket)?, context.clone()));
            }
            for listener in sockets.tcp {
                runtime.spawn(tcp::serve(relay::Acceptor::new(listener, limit())?, context.clone()));
            }
            let inbound_limit = limit();
            for (listener, origin) in sockets.inbound {
                runtime.spawn(inbound::serve(
                    relay::Acceptor::new(listener, Arc::clone(&inbound_limit))?,
                    origin,
                    context.clone(),
                ));
            }
        }
        drop(context);
        let thread =
            std::thread::Builder::new().name("gateway".into()).stack_size(STACK_BYTES).spawn(move || {
                runtime.block_on(async {
                    let _ = closed.clone().wait_for(|closing| *closing).await;
                    let _ = tokio::time::timeout(DRAIN_TIME, idle.recv()).await;
                });
                // A lookup that hangs must not hold up the exit.
                runtime.shutdown_background();
            })?;
        Ok(Self { thread, closing })
    }

    /// Call when the sandbox is gone. Decides what it left waiting, and sends what it had written.
    pub fn finish(self) {
        self.closing.send_replace(true);
        let _ = self.thread.join();
    }
}

/// For state that is valid between any two statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
