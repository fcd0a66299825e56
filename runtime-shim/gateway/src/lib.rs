//! The sandbox's only way to the network.
//!
//! The gateway runs outside the sandbox and holds sockets that were made inside it.
//! It answers every name with a made-up address, so it learns the name and the port
//! together when a connection arrives, and only an allowed name is ever resolved.
//! A `connect` is relayed as it is. A host with any other rule is served by `inspect`.
//!
//! The core knows a protocol only through the traits of `inspect::protocol`. The modules under `protocols`
//! are private to it, so the core cannot import one.

mod approvals;
mod authority;
mod cache;
mod definitions;
mod dial;
mod dns;
mod event;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hello;
mod in_force;
mod inbound;
mod inspect;
mod json;
mod labels;
mod lingering;
mod location;
mod lookups;
mod names;
mod pipe;
mod protocols;
mod proxy;
mod question;
mod refusal;
mod relay;
mod remedy;
mod rules;
mod secret;
mod sniff;
mod tcp;
mod traffic;
mod udp;
mod unnamed;
mod upload;

use std::collections::HashSet;
use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use aee_plan::{Caller, Plan, Resource};
use tokio::sync::{RwLock, Semaphore, mpsc, watch};

pub use crate::approvals::{Answer, Approvals, Interruption, USUAL_APPROVAL_TIMEOUT};
pub use crate::authority::Authority;
pub use crate::definitions::{Definitions, PinFile, Pinning};
pub use crate::event::{
    Event, ModelReply, PushedRef, RequestDecision, RequestOutcome, Seen, Tokens, Traffic,
};
use crate::in_force::{LoadedPolicy, PolicyInForce};
pub use crate::inbound::InboundPort;
pub use crate::inspect::verify::{ClientConfigs, TlsSetupError, configs as tls_client_configs};
pub use crate::labels::{Labeller, NotGained};
pub use crate::protocols::{Inspection, Lockfile, Lockfiles, McpRelay, McpServer, RewriteRefused};
pub use crate::proxy::{Proxy, proxy_variables};
pub use crate::question::Question;
pub use crate::remedy::connect_remedy;
pub use crate::secret::{
    AwsKeys, AwsSupply, LoginFile, MAX_SECRET_BYTES, Secret, SecretCommand, Secrets, Supply, placeholder,
    read_document, read_secret,
};

/// The most TCP connections that one listener serves at once, and the most UDP flows of one socket.
const MAX_CONNECTIONS: usize = 4096;
/// Each lookup of a name takes a blocking thread, so this many can hang at once.
const MAX_BLOCKING_THREADS: usize = 32;
/// Data that the command sent just before it ended has this long to get out.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// Cedar and the GraphQL parser recurse once for each level of nesting, so their threads need a large stack.
/// Only the part that is used takes memory.
const STACK_BYTES: usize = 64 << 20;

/// Says what the supervisor keeps of the gateway's events.
#[derive(Clone, Copy, PartialEq)]
pub enum Recording {
    /// There is no log, so no reply is counted or read.
    Off,
    /// A named sandbox keeps its recent records.
    Recent,
    /// The user has asked for the record, so a model is asked for usage that it would not report by itself.
    Requested,
}

/// What the gateway needs from the supervisor.
pub trait Supervisor: Send + Sync {
    /// Returns false if the event could not be recorded. The request is then refused.
    fn record(&self, event: &Event<'_>) -> bool;
    /// Whether to decide only, and neither resolve nor dial.
    fn is_rehearsal(&self) -> bool;
    /// Whether to go on without a rule that cannot be enforced, as if each were `optional`.
    fn is_best_effort(&self) -> bool;
    /// Whether to inspect whatever looks like HTTP, and report each request as `Seen`.
    fn is_learning(&self) -> bool;
    /// Whether a request that no rule decides waits for an answer.
    fn asks_when_undecided(&self) -> bool {
        false
    }

    fn recording(&self) -> Recording {
        Recording::Off
    }

    /// Returns what gives the sandbox its labels, if its policy has any.
    fn labeller(&self) -> Option<&Arc<dyn Labeller>> {
        None
    }

    /// Returns the IDs of commits that the workspace had at the launch. It may block.
    fn commits_at_launch(&self) -> HashSet<String> {
        HashSet::new()
    }

    fn approvals(&self) -> &Approvals;
    /// Returns the original destination of a connection that was redirected to the gateway.
    fn tcp_target(
        &self,
        stream: BorrowedFd<'_>,
        gateway: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SocketAddr>;
    /// Returns the original destination of the datagrams that `peer` sends to the gateway.
    fn udp_target(&self, gateway: SocketAddr, peer: SocketAddr) -> io::Result<SocketAddr>;
    /// Returns the program whose socket leads from `peer` to one of `ends`. It is also `None` where no rule
    /// has a `by`.
    fn caller(&self, peer: SocketAddr, ends: [SocketAddr; 2]) -> Option<Caller>;
    /// Returns an unconnected TCP socket, and where to connect it to reach the sandbox's server at `address`.
    fn inbound_socket(&self, address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)>;

    /// Returns what must be done before an allowed request for a model's next turn is sent, if anything. It
    /// may block.
    fn before_turn(&self) -> Option<Box<dyn FnOnce() + Send>> {
        None
    }
}

/// The sockets that the gateway serves.
#[derive(Default)]
pub struct Sockets {
    pub dns: Vec<UdpSocket>,
    pub tcp: Vec<TcpListener>,
    pub udp: Vec<UdpSocket>,
    /// These listen on the host's loopback, each for the same port inside the sandbox.
    pub inbound: Vec<InboundPort>,
}

/// A running gateway. All of its tasks run on one thread of its own.
pub struct Gateway {
    thread: JoinHandle<()>,
    closing: watch::Sender<bool>,
    runtime: tokio::runtime::Handle,
    context: TaskContext,
    inbound_limit: Arc<Semaphore>,
}

/// The state that each task holds. The gateway does not finish while a task that is still sending has one.
#[derive(Clone)]
struct TaskContext {
    /// The rules as they were when the task last refreshed its context.
    policy: LoadedPolicy,
    in_force: Arc<PolicyInForce>,
    closing: watch::Receiver<bool>,
    /// Each refresh of a login holds this for reading, and the gateway finishes only after them.
    refreshes: Arc<RwLock<()>>,
    _busy: mpsc::Sender<()>,
}

impl TaskContext {
    /// Completes once the sandbox is gone.
    async fn closed(&self) {
        let _ = self.closing.clone().wait_for(|closing| *closing).await;
    }
}

impl Gateway {
    /// Starts serving `sockets`. `inspection` is needed if the plan has inspected rules.
    pub fn start(
        plan: &Plan,
        inspection: Option<Inspection>,
        sockets: Sockets,
        supervisor: Arc<dyn Supervisor>,
    ) -> io::Result<Self> {
        let woken = Arc::<tokio::sync::Notify>::default();
        let waker = Arc::clone(&woken);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .on_thread_unpark(move || waker.notify_waiters())
            .enable_all()
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .build()?;
        let (closing, closed) = watch::channel(false);
        let (busy, mut idle) = mpsc::channel(1);
        let inspects = !plan.network.inspect.is_empty() || !plan.network.label_sources.inspect.is_empty();
        if inspection.is_none() && inspects {
            return Err(io::Error::other("inspected rules have no certificate authority"));
        }
        let inspector = inspection.map(|inspection| inspection.into_inspector(plan));
        let in_force = PolicyInForce::new(plan, inspector, supervisor);
        let refreshes = Arc::<RwLock<()>>::default();
        let context = TaskContext {
            refreshes: Arc::clone(&refreshes),
            policy: in_force.current(),
            in_force,
            closing: closed.clone(),
            _busy: busy,
        };
        let limit = || Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let inbound_limit = limit();
        let handle = runtime.handle().clone();
        {
            let _entered = runtime.enter();
            runtime.spawn(lingering::linger(woken));
            for socket in sockets.dns {
                runtime.spawn(dns::serve(udp::nonblocking(socket)?, Arc::clone(&context.policy.rules)));
            }
            for socket in sockets.udp {
                runtime.spawn(udp::serve(udp::nonblocking(socket)?, context.clone()));
            }
            for listener in sockets.tcp {
                runtime.spawn(tcp::serve(relay::Acceptor::new(listener, limit())?, context.clone()));
            }
            inbound::open(sockets.inbound, &inbound_limit, &context)?;
        }
        let thread =
            std::thread::Builder::new().name("gateway".into()).stack_size(STACK_BYTES).spawn(move || {
                runtime.block_on(async {
                    let _ = closed.clone().wait_for(|closing| *closing).await;
                    let _ = tokio::time::timeout(DRAIN_TIME, idle.recv()).await;
                    drop(refreshes.write().await);
                });
                // A lookup that hangs must not hold up the exit.
                runtime.shutdown_background();
            })?;
        Ok(Self { thread, closing, runtime: handle, context, inbound_limit })
    }

    /// Returns once `plan` is in force. Its lockfiles and secrets must be among the first plan's. `inbound`
    /// has the listeners for its new ports.
    pub fn reload(&self, plan: Plan, inbound: Vec<InboundPort>) -> io::Result<()> {
        let (done, is_done) = std::sync::mpsc::channel();
        let context = self.context.clone();
        let limit = Arc::clone(&self.inbound_limit);
        self.runtime.spawn(async move {
            context.in_force.replace(&plan);
            let opened = inbound::open(inbound, &limit, &context.refreshed());
            // The tasks whose leases ended run first.
            tokio::task::yield_now().await;
            let _ = done.send(opened);
        });
        is_done.recv().map_err(io::Error::other)?
    }

    /// Returns how much is used of a limit that the gateway enforces.
    pub fn spent(&self, limit: &aee_plan::Limit) -> u64 {
        let LoadedPolicy { rules, inspector } = &self.context.policy;
        if limit.parts().0.resource == Resource::Upload {
            return rules.upload.spent();
        }
        let mut protocols = inspector.iter().flat_map(|inspector| &inspector.protocols);
        protocols.find_map(|protocol| protocol.spent(limit)).unwrap_or(0)
    }

    /// Decides the connections that the sandbox left waiting, and sends what it had written. Call this once
    /// the sandbox is gone.
    pub fn finish(self) {
        drop(self.context);
        self.closing.send_replace(true);
        let _ = self.thread.join();
    }
}

/// Locks a mutex and ignores poisoning. It is only for state that is valid between any two statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
