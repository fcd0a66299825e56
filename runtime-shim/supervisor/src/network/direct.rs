//! `--network direct`: sets the eBPF programs up on the sandbox's cgroup, and logs what they report.

use std::cell::LazyCell;
use std::io::{self, PipeReader, PipeWriter};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use aee_direct::{Event, Events, Programs, SLOTS};
use aee_gateway::Sockets;
use aee_plan::{Dial, Maps, Network, Protocol, Scope, Table, Verdict};
use aee_quota::Cgroups;
use rustix::event::{PollFd, PollFlags, poll};

use super::{Endpoints, Recorder, Way};
use crate::Error;
use crate::audit::{Action, Decision};

/// Between two readings of the ring buffer, so that a busy sandbox does not wake us for each connection.
const BATCH_TIME: Duration = Duration::from_millis(5);

/// With `logged`, the programs report what they allow as well.
pub fn attach(maps: &Maps, cgroups: &mut Cgroups, logged: bool) -> Result<(Endpoints, Events), Error> {
    let refused = |reason| Error::Refused(format!("--network direct needs a v2 cgroup of its own: {reason}"));
    let gateway = cgroups.visit(aee_direct::Sockets::bind).map_err(refused)?;
    let Programs { flows, events } =
        Programs::attach(cgroups.unified().map_err(refused)?.1, maps, &gateway, logged)?;
    let sockets = Sockets { dns: vec![gateway.dns], tcp: gateway.tcp, udp: gateway.udp, inbound: Vec::new() };
    Ok((Endpoints { sockets, way: Way::Direct(flows), ..Endpoints::default() }, events))
}

pub struct KernelLog {
    running: PipeWriter,
    thread: JoinHandle<()>,
}

impl KernelLog {
    pub fn start(events: Events, network: Network, recorder: Arc<Recorder>) -> io::Result<Self> {
        let (ended, running) = io::pipe()?;
        let thread = std::thread::Builder::new()
            .name("ebpf-log".into())
            .spawn(move || serve(events, &ended, network, &recorder))?;
        Ok(Self { running, thread })
    }

    /// Call when the sandbox is gone. Logs what is left.
    pub fn finish(self) {
        drop(self.running);
        let _ = self.thread.join();
    }
}

fn serve(mut events: Events, ended: &PipeReader, mut network: Network, recorder: &Recorder) {
    // The maps hold verdicts and not rules, so the deciding rule is looked up here.
    let mut rules = std::mem::take(&mut network.connect);
    rules.retain(|rule| rule.by.is_empty());
    let (table, listening) = (LazyCell::new(|| Table::new(rules)), network.listening());
    let log = |event| match event {
        Event::Outward { protocol, target, allowed } => {
            let dial = dial(protocol, target);
            let verdict = Some(table.decide(dial)).filter(|verdict| verdict.is_allowed() == allowed);
            recorder.record(&aee_gateway::Event::Decided(dial, verdict.unwrap_or(Verdict::Default)))
        }
        Event::Inward { peer, port, allowed } => match listening.get(&port).filter(|_| allowed) {
            Some(origin) => recorder.record(&aee_gateway::Event::Inbound { port, peer, origin }),
            None => recorder.refuse_caller(peer, port),
        },
        Event::Routed(protocol, hop) => {
            refuse(recorder, dial(protocol, hop), ": the packet carries a route of its own")
        }
        Event::Crowded(target) => refuse(
            recorder,
            dial(Protocol::Udp, target),
            &format!(": one socket can send to {SLOTS} names at once; use more sockets"),
        ),
        Event::Socket(protocol) => {
            let request = format!("syscall socket when {{ arg2 == {protocol} }}");
            recorder.refuse(
                request,
                ": on the host's network there is only TCP and UDP",
                |audit, decision| audit.restraint(decision),
            )
        }
        Event::Lost(count) => {
            recorder
                .notices
                .say("the eBPF programs refused requests faster than they could be logged".to_owned());
            let message = format!("{count} requests were refused, and could not be logged one by one");
            recorder.audit.restraint(&Decision {
                action: Action::Denied,
                request: "connect".to_owned(),
                rule: None,
                message: &message,
            })
        }
    };
    loop {
        let mut polled = [PollFd::new(ended, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        let last =
            rustix::io::retry_on_intr(|| poll(&mut polled, None)).is_err() || !polled[0].revents().is_empty();
        while let Some(event) = events.next() {
            if !log(event) {
                events.close();
            }
        }
        if last {
            return;
        }
        std::thread::sleep(BATCH_TIME);
    }
}

fn dial(protocol: Protocol, target: SocketAddr) -> Dial<'static> {
    Dial {
        protocol,
        port: target.port(),
        name: None,
        address: Some((target.ip(), Scope::of(target.ip(), false))),
        caller: None,
    }
}

fn refuse(recorder: &Recorder, dial: Dial<'_>, why: &str) -> bool {
    recorder.refuse(dial.to_string(), why, |audit, decision| audit.outbound(decision, dial))
}
