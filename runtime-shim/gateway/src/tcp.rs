//! Outward TCP connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use aee_plan::{Dial, Protocol, Verdict};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::task::JoinSet;

use crate::dial::Target;
use crate::relay::{Acceptor, relay, reset};
use crate::{Context, Event, Shared};

/// How long one address has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIME: Duration = Duration::from_secs(120);
const MAX_HELLO_BYTES: usize = 64 << 10;

pub async fn serve(acceptor: Acceptor, context: Context) {
    while let Some((inside, peer, permit)) = acceptor.next(&context).await {
        let context = context.clone();
        tokio::spawn(async move {
            let shared = Arc::clone(&context.shared);
            match open(&inside, peer, &shared).await {
                Some((target, outside)) => {
                    relay(inside, outside, context, async |from| opening(from, &target, &shared).await).await
                }
                None => reset(&inside),
            }
            drop(permit);
        });
    }
}

async fn open(inside: &TcpStream, peer: SocketAddr, shared: &Shared) -> Option<(Target, TcpStream)> {
    let dialled = shared.supervisor.tcp_target(inside.as_fd(), inside.local_addr().ok()?, peer);
    let target = Target::new(Protocol::Tcp, dialled.ok()?, shared);
    let tunnel = shared.proxy.tunnel(&target);
    let addresses = target.admit(shared, tunnel.is_some()).await?;
    let connecting = async {
        match tunnel {
            Some(tunnel) => tunnel.open().await,
            None => connect(addresses).await,
        }
    };
    let outside =
        tokio::time::timeout(CONNECT_TIME, connecting).await.unwrap_or_else(|late| Err(late.into()));
    let outside =
        outside.inspect_err(|error| _ = shared.supervisor.record(&Event::Unreachable(target.dial(), error)));
    Some((target, outside.ok()?))
}

/// The first of `addresses` to answer.
async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (mut waiting, mut attempts, mut failure) =
        (addresses.into_iter(), JoinSet::new(), io::ErrorKind::NotFound.into());
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => return Ok(stream),
            Ok(Some(Ok(Err(error)))) => failure = error,
            Ok(None) => return Err(failure),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

/// Reads the client's first bytes. If they open TLS, nothing passes until the server name is checked:
/// one address often serves many names, and the server goes by this one.
async fn opening(from: &mut ReadHalf<'_>, target: &Target, shared: &Shared) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    let undecided = |bytes: &[u8]| bytes.len() < 6 && matches!(bytes, [] | [20..=23] | [20..=23, 0..=15, ..]);
    while undecided(&bytes) && from.read_buf(&mut bytes).await? > 0 {}
    if !opens_tls(&bytes) {
        return Ok(bytes);
    }
    let (dial, asked) = (target.dial(), server_name(from, &mut bytes).await?);
    let event = match (&asked, dial.name) {
        (Err(Unreadable), _) => Event::WrongServerName(dial, None),
        (Ok(Some(asked)), Some(name)) if asked != name => Event::WrongServerName(dial, Some(asked)),
        // An address rule opens the address under any name, but for one that is denied.
        (Ok(Some(asked)), None) => {
            let named = Dial { name: Some(asked), address: None, ..dial };
            match shared.table.decide(named) {
                verdict @ Verdict::Denied(_) => Event::Decided(named, verdict),
                _ => return Ok(bytes),
            }
        }
        _ => return Ok(bytes),
    };
    shared.supervisor.record(&event);
    Err(io::ErrorKind::PermissionDenied.into())
}

/// A record's type, version and length, then its first byte. Some servers take any version on the first
/// hello, or skip a warning before it. Protocols that open with a little-endian length must not match.
fn opens_tls(bytes: &[u8]) -> bool {
    matches!(bytes, [20..=23, 3, 1..=4, ..] | [22, 0..=15, _, _, _, 1, ..] | [21, 0..=15, _, 0, 2, 1, ..])
}

struct Unreadable;

/// Reads on until `bytes` holds the whole hello.
async fn server_name(
    from: &mut ReadHalf<'_>,
    bytes: &mut Vec<u8>,
) -> io::Result<Result<Option<String>, Unreadable>> {
    let (mut parser, mut parsed) = (rustls::server::Acceptor::default(), 0);
    while bytes.len() < MAX_HELLO_BYTES {
        if parsed == bytes.len() && from.read_buf(bytes).await? == 0 {
            break;
        }
        let Ok(taken @ 1..) = parser.read_tls(&mut bytes.get(parsed..).unwrap_or_default()) else { break };
        parsed += taken;
        match parser.accept() {
            Ok(Some(hello)) => {
                return Ok(Ok(hello
                    .client_hello()
                    .server_name()
                    .map(|name| name.trim_end_matches('.').to_ascii_lowercase())));
            }
            Ok(None) => {}
            Err(_) => break,
        }
    }
    Ok(Err(Unreadable))
}
