//! Joins the gateway to the sandbox, the terminal and the audit log.
//!
//! The gateway's thread and runtime start when the first packet arrives, so a
//! command that uses no network pays for neither.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aee_confine::{Channel, Socket};
use aee_gateway::{Event, Gateway, Sockets};
use aee_layout::Unenforced;
use aee_plan::{ConnectRule, Dial, LOCALHOST, Network, Protocol, Scope, Verdict, quote};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::audit::{Action, Audit, Decision};
use crate::notice::Notices;

#[derive(Default)]
pub struct Endpoints {
    sockets: Sockets,
    netfilter: Option<OwnedFd>,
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
                Socket::Netfilter => self.netfilter = Some(socket),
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

    pub fn start(self, rules: &[ConnectRule], init: Channel, audit: Arc<Audit>) -> io::Result<Gateway> {
        // Each connection takes two descriptors. The command has already inherited the caller's limit.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, rustix::process::Rlimit { current: limit.maximum, ..limit });
        let link =
            Link { netfilter: self.netfilter, init: Mutex::new(init), audit, notices: Notices::default() };
        Gateway::start(rules.to_vec(), self.sockets, Arc::new(link))
    }
}

struct Link {
    netfilter: Option<OwnedFd>,
    init: Mutex<Channel>,
    audit: Arc<Audit>,
    notices: Notices,
}

impl aee_gateway::Supervisor for Link {
    fn record(&self, event: &Event<'_>) -> bool {
        let (dial, rule, refusal) = match *event {
            Event::Inbound { port, peer, origin } => {
                let decision = Decision {
                    action: Action::Allowed,
                    request: format!("listen {port}"),
                    rule: Some(origin),
                    message: "allowed",
                };
                return self.audit.inbound(&decision, peer, port);
            }
            Event::Unreachable(dial, error) => {
                self.notices.say(format!("{dial} is permitted, but failed outside the sandbox: {error}"));
                return true;
            }
            Event::Decided(dial, Verdict::Allowed(origin)) => (dial, Some(origin), None),
            Event::Decided(dial, Verdict::Denied(origin)) => {
                (dial, Some(origin), Some(format!("denied {dial}{} by {origin}", at(dial))))
            }
            Event::Decided(dial, Verdict::Default) => (dial, None, Some(by_default(dial))),
            Event::WrongServerName(dial, Some(asked)) => (
                dial,
                None,
                Some(format!(
                    "denied {dial}: its TLS server name is {}; connect to that name instead",
                    quote(asked)
                )),
            ),
            Event::WrongServerName(dial, None) => (
                dial,
                None,
                Some(format!("denied {dial}: it opens with TLS, and the server name cannot be read")),
            ),
        };
        let action = if refusal.is_some() { Action::Denied } else { Action::Allowed };
        let decision = Decision {
            action,
            request: dial.to_string(),
            rule,
            message: refusal.as_deref().unwrap_or("allowed"),
        };
        let recorded = self.audit.outbound(&decision, dial);
        refusal.into_iter().for_each(|refusal| self.notices.say(refusal));
        recorded
    }

    fn udp_target(&self, gateway: SocketAddr, peer: SocketAddr) -> io::Result<SocketAddr> {
        let found = aee_confine::original_udp_target(
            self.netfilter.as_ref().ok_or(Errno::BADF)?.as_fd(),
            gateway,
            peer,
        );
        found.inspect_err(|error| self.notices.say(format!("dropped a datagram, since the kernel cannot say where it was going: {error}; UDP needs nf_conntrack_netlink")))
    }

    fn socket_inside(&self, ipv6: bool) -> io::Result<OwnedFd> {
        let init = self.init.lock().map_err(|_| Errno::BADF)?;
        init.send(&ipv6, &[])?;
        let ((), mut sockets) = init.receive()?;
        Ok(sockets.pop().ok_or(Errno::AFNOSUPPORT)?)
    }
}

fn at(dial: Dial<'_>) -> String {
    dial.name.and(dial.address).map_or_else(String::new, |(address, _)| format!(" at {address}"))
}

fn by_default(dial: Dial<'_>) -> String {
    let (why, missing) = match dial.name.and(dial.address) {
        None => ("", dial),
        Some((_, Scope::Private)) => {
            (": a wildcard does not reach a private address", Dial { address: None, ..dial })
        }
        Some(_) => (": a name does not reach that address without a rule on it", Dial { name: None, ..dial }),
    };
    format!("denied {dial}{}{why}; to allow it, add: allow {missing}", at(dial))
}
