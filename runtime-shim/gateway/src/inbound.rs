//! `allow listen`: connections from the host's loopback to a server inside.

use std::io;
use std::net::IpAddr;

use aee_plan::{LOCALHOST, Origin};
use tokio::net::{TcpSocket, TcpStream};

use crate::relay::{Acceptor, relay, reset};
use crate::{Context, Event, Shared};

pub async fn serve(acceptor: Acceptor, origin: Origin, context: Context) {
    while let Some((outside, peer, permit)) = acceptor.next(&context).await {
        let Ok(own) = outside.local_addr() else { continue };
        let (context, port) = (context.clone(), own.port());
        if !context.shared.supervisor.record(&Event::Inbound { port, peer, origin: &origin }) {
            reset(&outside);
            continue;
        }
        tokio::spawn(async move {
            // The server may listen on either family, whichever the caller used.
            let [v4, v6] = LOCALHOST;
            let (first, second) = if own.is_ipv4() { (v4, v6) } else { (v6, v4) };
            let inside = match connect(&context.shared, first, port).await {
                Err(_) => connect(&context.shared, second, port).await,
                connected => connected,
            };
            match inside {
                Ok(inside) => relay(inside, outside, context, async |_| Ok(Vec::new()), |_| true).await,
                Err(_) => reset(&outside),
            }
            drop(permit);
        });
    }
}

async fn connect(shared: &Shared, address: IpAddr, port: u16) -> io::Result<TcpStream> {
    TcpSocket::from_std_stream(shared.supervisor.socket_inside(address.is_ipv6())?.into())
        .connect((address, port).into())
        .await
}
