//! Relays the sandbox's outward UDP. Each pair of a sandbox socket and a target is a flow, which is decided
//! once.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use aee_plan::Protocol;
use rustix::net::RecvFlags;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::dial::{DialTarget, report_unreachable};
use crate::rules::CloseSignal;
use crate::traffic::{ConnectionReport, FarEnd};
use crate::{Event, MAX_CONNECTIONS, TaskContext, lock};

const MAX_DATAGRAM: usize = 65_535;
/// This many datagrams can wait for one flow. More are dropped, as a full socket would drop them.
const MAX_QUEUED_DATAGRAMS: usize = 256;
/// The datagrams that wait, over all flows, take at most this many bytes.
const MAX_QUEUED_BYTES: usize = 32 << 20;
const IDLE_TIME: Duration = Duration::from_secs(120);
/// A refused flow swallows datagrams for this long before it is decided, and logged, again.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

type Datagram = (Vec<u8>, OwnedSemaphorePermit);

pub fn nonblocking(socket: std::net::UdpSocket) -> io::Result<UdpSocket> {
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}

pub async fn serve(socket: UdpSocket, context: TaskContext) {
    let Ok(gateway_address) = socket.local_addr() else { return };
    let socket = Arc::new(socket);
    let mut buffer = vec![0; MAX_DATAGRAM];
    let mut flows = HashMap::<_, mpsc::Sender<Datagram>>::new();
    // Flows that are refused at once have permits of their own, so that a flood of them keeps out no other.
    let [open, refused, queued_bytes] =
        [MAX_CONNECTIONS, MAX_CONNECTIONS, MAX_QUEUED_BYTES].map(Semaphore::new).map(Arc::new);
    loop {
        let received = tokio::select! {
            received = socket.recv_from(&mut buffer) => received.ok(),
            () = context.closed() => match rustix::net::recvfrom(&*socket, buffer.as_mut_slice(), RecvFlags::DONTWAIT) {
                Ok((length, _, peer)) => peer.and_then(|peer| Some((length, peer.try_into().ok()?))),
                Err(_) => return,
            },
        };
        let Some((length, peer)) = received else { continue };
        let Ok(dialled) = context.policy.rules.supervisor.udp_target(gateway_address, peer) else { continue };
        if flows.get(&(peer, dialled)).is_none_or(mpsc::Sender::is_closed) {
            let context = context.refreshed();
            let target = DialTarget::new(Protocol::Udp, dialled, &context.policy.rules);
            let permits = if context.policy.rules.connect_table.decide(target.dial()).is_allowed() {
                &open
            } else {
                &refused
            };
            let Ok(permit) = Arc::clone(permits).try_acquire_owned() else { continue };
            if flows.len() == flows.capacity() {
                flows.retain(|_, flow| !flow.is_closed());
                flows.reserve(flows.len());
            }
            let (sender, datagrams) = mpsc::channel(MAX_QUEUED_DATAGRAMS);
            let socket = Arc::clone(&socket);
            tokio::spawn(async move {
                flow(datagrams, socket, peer, target, context).await;
                drop(permit);
            });
            flows.insert((peer, dialled), sender);
        }
        if let Some((flow, datagram)) = flows.get(&(peer, dialled)).zip(buffer.get(..length))
            && let Ok(bytes) = Arc::clone(&queued_bytes).try_acquire_many_owned(length as u32)
        {
            let _ = flow.try_send((datagram.to_vec(), bytes));
        }
    }
}

async fn flow(
    mut datagrams: mpsc::Receiver<Datagram>,
    inside: Arc<UdpSocket>,
    peer: SocketAddr,
    target: DialTarget,
    context: TaskContext,
) {
    let admitted = target
        .admit(&context.policy.rules, false)
        .await
        .inspect_err(|error| report_unreachable(error, &target, &context.policy.rules));
    let Ok(mut addresses) = admitted else {
        let _ = tokio::time::timeout(REFUSAL_TIME, async { while datagrams.recv().await.is_some() {} }).await;
        return;
    };
    // UDP cannot tell which address answers, so take the family that the client chose.
    addresses.sort_by_key(|address| address.is_ipv4() != target.dialled.is_ipv4());
    let outside = match addresses.iter().map(connect).reduce(Result::or) {
        Some(Ok(outside)) => outside,
        Some(Err(error)) => {
            context.policy.rules.supervisor.record(&Event::Unreachable(target.dial(), &error));
            return;
        }
        None => return,
    };
    lock(&target.history).addresses.extend(outside.peer_addr().map(|peer| peer.ip()));
    let target = Arc::new(target);
    let report =
        ConnectionReport::new(FarEnd::Dialled(Arc::clone(&target)), &context.policy.rules.supervisor);
    let close_signal = CloseSignal::default();
    let Some(lease) = context.lease(&close_signal, move |new| target.is_admitted(&new.rules)) else { return };
    let mut reply = Vec::with_capacity(MAX_DATAGRAM);
    loop {
        reply.clear();
        tokio::select! {
            datagram = datagrams.recv() => match datagram {
                Some(_) if close_signal.initialized() => return,
                Some((datagram, _)) if context.policy.rules.charge_upload(datagram.len().max(1), None).is_err() => {}
                Some((datagram, _)) => report.traffic.sent.add(outside.send(&datagram).await.unwrap_or(0)),
                None => return,
            },
            received = outside.recv_buf(&mut reply) => if received.is_ok() {
                report.traffic.received.add(reply.len());
                let _ = inside.send_to(&reply, peer).await;
            },
            () = tokio::time::sleep(IDLE_TIME) => return,
            () = lease.ended() => return,
        }
    }
}

fn connect(address: &SocketAddr) -> io::Result<UdpSocket> {
    let any: SocketAddr =
        if address.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
    let socket = std::net::UdpSocket::bind(any)?;
    socket.connect(address)?;
    nonblocking(socket)
}
