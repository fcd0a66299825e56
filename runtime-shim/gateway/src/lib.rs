//! The sandbox's only way to the network.
//!
//! The gateway runs outside the sandbox and holds sockets that were made inside it.
//! It answers every name with a made-up address, so it learns the name and the port
//! together when a connection arrives, and only an allowed name is ever resolved.

mod dial;
mod dns;
mod inbound;
mod names;
mod proxy;
mod relay;
mod tcp;
mod udp;

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use aee_plan::{ConnectRule, Dial, Origin, Table, Verdict};
use tokio::sync::{Semaphore, mpsc, watch};

use crate::names::Names;

/// TCP connections and UDP flows at once, of each kind.
const MAX_CONNECTIONS: usize = 4096;
/// How long data that the command sent just before it ended has to get out.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// What the gateway needs from the supervisor.
pub trait Supervisor: Send + Sync {
    /// Returns false if the event could not be recorded. The request is then refused.
    fn record(&self, event: &Event<'_>) -> bool;
    /// Where a connection that arrived at the gateway was going.
    fn tcp_target(
        &self,
        stream: BorrowedFd<'_>,
        gateway: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SocketAddr>;
    fn udp_target(&self, gateway: SocketAddr, peer: SocketAddr) -> io::Result<SocketAddr>;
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
        rules: Vec<ConnectRule>,
        sockets: Sockets,
        supervisor: Arc<dyn Supervisor>,
    ) -> io::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(32).build()?;
        let ((closing, closed), (busy, mut idle)) = (watch::channel(false), mpsc::channel(1));
        let shared = Shared {
            table: Table::new(rules),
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
        let thread = std::thread::Builder::new().name("gateway".into()).spawn(move || {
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
