//! Implements `--network direct`: attaches the eBPF programs to the sandbox's cgroup, and logs what they
//! report.

use std::io::{self, PipeReader, PipeWriter};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use aee_audit::{Action, Decision};
use aee_direct::{Event, Events, Programs, Rules, SLOTS};
use aee_gateway::Sockets;
use aee_plan::{Dial, Maps, Network, Origin, Protocol, Scope, Table, Verdict};
use aee_quota::{Cgroups, ProcessTree};
use procfs::process::{FDTarget, Process};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::{GatewaySetup, Recorder, Redirection};
use crate::error::Error;

/// The pause between two readings of the ring buffer, so that a busy sandbox does not wake the shim for each
/// connection.
const BATCH_TIME: Duration = Duration::from_millis(5);

/// This is recorded for a connection that was allowed by a rule which is no longer in force.
static REPLACED_RULE: LazyLock<Origin> =
    LazyLock::new(|| Origin { rule: "before a reload".to_owned(), ..Origin::default() });

/// Binds the gateway's sockets, and attaches the programs. With `logged`, they also report what they allow.
pub fn attach(
    maps: Maps,
    cgroups: &mut Cgroups,
    logged: bool,
) -> Result<(GatewaySetup, AttachedEbpf), Error> {
    let refused = |reason| Error::Refused(format!("--network direct needs a v2 cgroup of its own: {reason}"));
    let gateway = cgroups.visit(aee_direct::Sockets::bind).map_err(refused)?;
    let Programs { flows, events, rules } =
        Programs::attach(cgroups.unified().map_err(refused)?.1, &maps, &gateway, logged)?;
    let sockets = Sockets { dns: vec![gateway.dns], tcp: gateway.tcp, udp: gateway.udp, inbound: Vec::new() };
    Ok((
        GatewaySetup { sockets, redirection: Redirection::Ebpf(flows), ..GatewaySetup::default() },
        AttachedEbpf { events, rules, maps },
    ))
}

/// The eBPF programs once they are attached, and before anything reads their events.
pub struct AttachedEbpf {
    events: Events,
    rules: Rules,
    maps: Maps,
}

/// Finds the rule behind an event, since the eBPF maps hold only verdicts.
struct RuleOrigins {
    table: LazyLock<Table, Box<dyn FnOnce() -> Table + Send>>,
    listening: std::collections::BTreeMap<u16, Origin>,
}

impl RuleOrigins {
    fn new(network: &Network) -> Self {
        let rules = network.connect.iter().filter(|rule| rule.by.is_empty()).cloned().collect();
        let listening =
            network.listening().into_iter().map(|(port, origin)| (port, origin.clone())).collect();
        Self { table: LazyLock::new(Box::new(|| Table::new(rules))), listening }
    }
}

/// The eBPF programs of a running sandbox, and the thread that logs their events.
pub struct RunningEbpf {
    pub rules: Rules,
    maps: Maps,
    origins: Arc<Mutex<RuleOrigins>>,
    /// Closing this pipe tells the thread to log what is left, and to end.
    stop_writer: PipeWriter,
    thread: JoinHandle<()>,
}

impl RunningEbpf {
    pub fn start(
        AttachedEbpf { events, rules, maps }: AttachedEbpf,
        network: &Network,
        recorder: Arc<Recorder>,
    ) -> io::Result<Self> {
        let (stop_reader, stop_writer) = io::pipe()?;
        let origins = Arc::new(Mutex::new(RuleOrigins::new(network)));
        let known = Arc::clone(&origins);
        let thread = std::thread::Builder::new()
            .name("ebpf-log".into())
            .spawn(move || log_events(events, &stop_reader, &known, &recorder))?;
        Ok(Self { rules, maps, origins, stop_writer, thread })
    }

    /// Puts in force `maps`, which have been written to `rules`, and resets the connections that they no
    /// longer allow.
    pub fn switch(&mut self, maps: Maps, network: &Network, init: Pid) -> Result<(), aee_direct::Error> {
        self.rules.switch()?;
        if let Ok(mut origins) = self.origins.lock() {
            *origins = RuleOrigins::new(network);
        }
        let old = std::mem::replace(&mut self.maps, maps);
        // The programs drop such a connection's packets from here on. A reset also tells both of its ends.
        for stream in tcp_sockets(init) {
            let Ok((local, peer)) = stream.local_addr().and_then(|local| Ok((local, stream.peer_addr()?)))
            else {
                continue;
            };
            let passes =
                |maps: &Maps| maps.passes(Protocol::Tcp, peer) || maps.listen.contains(&local.port());
            if passes(&old) && !passes(&self.maps) {
                let _ = rustix::net::connect_unspec(&stream);
            }
        }
        Ok(())
    }

    /// Logs the remaining events, and ends the thread. Call it when the sandbox is gone.
    pub fn finish(self) {
        drop(self.stop_writer);
        let _ = self.thread.join();
    }
}

/// Returns a duplicate of each TCP socket that a process of the sandbox holds.
fn tcp_sockets(init: Pid) -> impl Iterator<Item = TcpStream> {
    let of_process = |pid| {
        let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let files = Process::new(pid).ok()?.fd().ok()?;
        let sockets = files.flatten().filter(|file| matches!(file.target, FDTarget::Socket(_)));
        Some(sockets.filter_map(move |file| pidfd_getfd(&handle, file.fd, PidfdGetfdFlags::empty()).ok()))
    };
    let all =
        ProcessTree::new(init).members().unwrap_or_default().into_iter().filter_map(of_process).flatten();
    all.filter(|socket| rustix::net::sockopt::socket_protocol(socket) == Ok(Some(rustix::net::ipproto::TCP)))
        .map(Into::into)
}

/// Logs the programs' events until `stop_reader` is closed.
fn log_events(
    mut events: Events,
    stop_reader: &PipeReader,
    origins: &Mutex<RuleOrigins>,
    recorder: &Recorder,
) {
    loop {
        let mut polled = [PollFd::new(stop_reader, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        let is_last =
            rustix::io::retry_on_intr(|| poll(&mut polled, None)).is_err() || !polled[0].revents().is_empty();
        while let Some(event) = events.next() {
            if !origins.lock().is_ok_and(|origins| log_event(event, &origins, recorder)) {
                events.close();
            }
        }
        if is_last {
            return;
        }
        std::thread::sleep(BATCH_TIME);
    }
}

/// Returns false if the event had to be recorded and could not be.
fn log_event(event: Event, RuleOrigins { table, listening }: &RuleOrigins, recorder: &Recorder) -> bool {
    match event {
        Event::Outward { protocol, target, allowed } => {
            let dial = dial(protocol, target);
            let verdict = Some(table.decide(dial)).filter(|verdict| verdict.is_allowed() == allowed);
            // The rule that let it through may have been replaced since.
            let unknown = if allowed { Verdict::Allowed(&REPLACED_RULE) } else { Verdict::Default };
            recorder.record(&aee_gateway::Event::Decided(dial, verdict.unwrap_or(unknown)))
        }
        Event::Inward { peer, port, allowed: true } => {
            let origin = listening.get(&port).unwrap_or(&REPLACED_RULE);
            recorder.record(&aee_gateway::Event::Inbound { port, peer, origin })
        }
        Event::Inward { peer, port, .. } => recorder.refuse_inbound(peer, port),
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
