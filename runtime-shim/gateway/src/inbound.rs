//! Implements `allow listen`: relays connections from the host's loopback to a server inside the sandbox.

use std::io;
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;

use aee_plan::LOCALHOST;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;

use crate::in_force::Lease;
use crate::relay::{Acceptor, relay, reset};
use crate::rules::{CloseSignal, NetworkRules};
use crate::traffic::{ConnectionReport, FarEnd};
use crate::{Event, TaskContext};

/// Serves each listener for as long as the rules name its port. It must be called inside the runtime.
pub fn open(listeners: Vec<TcpListener>, limit: &Arc<Semaphore>, context: &TaskContext) -> io::Result<()> {
    for listener in listeners {
        let port = listener.local_addr()?.port();
        let context = context.clone();
        let acceptor = Acceptor::new(listener, Arc::clone(limit))?;
        let Some(lease) =
            context.lease(&CloseSignal::default(), move |new| new.rules.listening.contains_key(&port))
        else {
            continue;
        };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = lease.ended() => {}
                () = serve(acceptor, &lease, context) => {}
            }
        });
    }
    Ok(())
}

async fn serve(acceptor: Acceptor, lease: &Arc<Lease>, context: TaskContext) {
    while let Some((outside, peer, permit)) = acceptor.next(&context).await {
        let Ok(local_address) = outside.local_addr() else { continue };
        let context = context.refreshed();
        let port = local_address.port();
        let lease = Arc::clone(lease);
        let NetworkRules { listening, supervisor, .. } = &*context.policy.rules;
        if !listening
            .get(&port)
            .is_some_and(|origin| supervisor.record(&Event::Inbound { port, peer, origin }))
        {
            reset(&outside);
            continue;
        }
        tokio::spawn(async move {
            // The server may listen on either family, whichever the caller used.
            let [v4, v6] = LOCALHOST;
            let (first, second) = if local_address.is_ipv4() { (v4, v6) } else { (v6, v4) };
            let inside = match connect(&context.policy.rules, first, port).await {
                Err(_) => connect(&context.policy.rules, second, port).await,
                connected => connected,
            };
            match inside {
                Ok(inside) => {
                    let report = ConnectionReport::new(
                        FarEnd::Caller { port, peer },
                        &context.policy.rules.supervisor,
                    );
                    relay(inside, outside, context, &lease, report, async |_| Ok(Vec::new()), |_| true).await
                }
                Err(_) => reset(&outside),
            }
            drop(permit);
        });
    }
}

async fn connect(rules: &NetworkRules, address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let (socket, real) = rules.supervisor.inbound_socket((address, port).into())?;
    TcpSocket::from_std_stream(socket.into()).connect(real).await
}
