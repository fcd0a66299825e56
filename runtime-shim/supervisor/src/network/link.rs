//! Answers the gateway's questions about the sandbox, such as where a connection was going and who made it.

use aee_history::LaunchRefs;
use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aee_broker::Routes;
use aee_confine::Channel;
use aee_direct::Flows;
use aee_gateway::{Approvals, Event, Labeller, Recording};
use aee_plan::{Caller, Protocol};
use rustix::io::Errno;
use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst};

use super::Recorder;
use super::callers::CallerFinder;

/// What sends the sandbox's traffic to the gateway, and so knows where it was going.
pub enum Redirection {
    /// nftables redirects it. The netlink socket asks conntrack for a datagram's original destination.
    Nftables(Option<Mutex<OwnedFd>>),
    /// In direct mode the eBPF programs redirect it, and note each destination in a map.
    Ebpf(Flows),
    /// In `landlock_only` mode the broker connects each socket to the gateway itself.
    Broker(Arc<Routes>),
}

impl Default for Redirection {
    fn default() -> Self {
        Self::Nftables(None)
    }
}

/// The supervisor as the gateway sees it.
pub struct GatewayLink {
    pub redirection: Redirection,
    /// Over this channel, init makes sockets in the sandbox's network namespace.
    pub init: Mutex<Channel>,
    /// This is `None` if no rule has a `by`.
    pub callers: Mutex<Option<CallerFinder>>,
    pub recorder: Arc<Recorder>,
    pub labeller: Option<Arc<dyn Labeller>>,
}

impl aee_gateway::Supervisor for GatewayLink {
    fn record(&self, event: &Event<'_>) -> bool {
        self.recorder.record(event)
    }

    fn is_best_effort(&self) -> bool {
        self.recorder.best_effort
    }

    fn is_rehearsal(&self) -> bool {
        self.recorder.is_rehearsal
    }

    fn is_learning(&self) -> bool {
        self.recorder.learner.is_some()
    }

    fn asks_when_undecided(&self) -> bool {
        self.recorder.asks_when_undecided
    }

    fn recording(&self) -> Recording {
        self.recorder.recording
    }

    fn labeller(&self) -> Option<&Arc<dyn Labeller>> {
        self.labeller.as_ref()
    }

    fn commits_at_launch(&self) -> HashSet<String> {
        self.recorder.launch_refs.get().map(LaunchRefs::commits).unwrap_or_default()
    }

    fn approvals(&self) -> &Approvals {
        &self.recorder.approvals
    }

    fn tcp_target(
        &self,
        stream: BorrowedFd<'_>,
        gateway: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SocketAddr> {
        match &self.redirection {
            Redirection::Ebpf(flows) => flows.target(Protocol::Tcp, gateway, peer),
            Redirection::Broker(routes) => Ok(routes.target(Protocol::Tcp, peer).ok_or(Errno::NOENT)?),
            Redirection::Nftables(_) if gateway.is_ipv4() => Ok(ip_original_dst(stream)?.into()),
            Redirection::Nftables(_) => Ok(ipv6_original_dst(stream)?.into()),
        }
    }

    fn udp_target(&self, gateway: SocketAddr, peer: SocketAddr) -> io::Result<SocketAddr> {
        let netfilter = match &self.redirection {
            Redirection::Ebpf(flows) => return flows.target(Protocol::Udp, gateway, peer),
            Redirection::Broker(routes) => {
                return Ok(routes.target(Protocol::Udp, peer).ok_or(Errno::NOENT)?);
            }
            Redirection::Nftables(netfilter) => {
                netfilter.as_ref().and_then(|socket| socket.lock().ok()).ok_or(Errno::BADF)?
            }
        };
        aee_confine::original_udp_target(netfilter.as_fd(), gateway, peer).inspect_err(|error| {
            self.recorder.notices.say(format!(
                "dropped a datagram, since the kernel cannot say where it was going: {error}; UDP needs nf_conntrack_netlink"
            ));
        })
    }

    fn caller(&self, peer: SocketAddr, ends: [SocketAddr; 2]) -> Option<Caller> {
        self.callers.lock().ok()?.as_mut()?.identify(peer, ends)
    }

    fn before_turn(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let turns = self.recorder.turns.get()?.clone();
        Some(Box::new(move || _ = turns.send(())))
    }

    fn inbound_socket(&self, address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
        if let Redirection::Broker(routes) = &self.redirection {
            return routes.way_in(address);
        }
        let init = self.init.lock().map_err(|_| Errno::BADF)?;
        init.send(&address.is_ipv6(), &[])?;
        let ((), mut sockets) = init.receive()?;
        Ok((sockets.pop().ok_or(Errno::AFNOSUPPORT)?, address))
    }
}
