//! Outward TCP connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use aee_plan::{Dial, Effect, Protocol, Verdict};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::task::JoinSet;

use crate::dial::{Target, report};
use crate::relay::{Acceptor, relay, reset};
use crate::{Context, Event, Shared, inspect, lock};

/// How long one address has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIME: Duration = Duration::from_secs(120);
const MAX_HELLO_BYTES: usize = 64 << 10;

pub async fn serve(acceptor: Acceptor, context: Context) {
    while let Some((inside, peer, permit)) = acceptor.next(&context).await {
        let context = context.clone();
        tokio::spawn(async move {
            let shared = Arc::clone(&context.shared);
            let Some(target) = target(&inside, peer, &shared) else { return reset(&inside) };
            let inspects = shared
                .inspector
                .as_ref()
                .filter(|inspector| inspector.rules_at(target.dial()).next().is_some());
            if let Some(inspector) =
                inspects.filter(|_| !matches!(shared.table.decide(target.dial()), Verdict::Denied(_)))
            {
                target.name.iter().for_each(|name| lock(&shared.names).keep(name));
                let target = Target { inspected: true, ..target };
                return inspect::serve(inside, target, Arc::clone(inspector), context, permit).await;
            }
            match dial(&target, &shared).await {
                Ok(outside) => {
                    let spend = |bytes| shared.spend(bytes, None).is_ok();
                    relay(inside, outside, context, async |from| opening(from, &target, &shared).await, spend)
                        .await
                }
                Err(error) => {
                    report(&error, &target, &shared);
                    reset(&inside);
                }
            }
            drop(permit);
        });
    }
}

fn target(inside: &TcpStream, peer: SocketAddr, shared: &Shared) -> Option<Target> {
    let gateway = inside.local_addr().ok()?;
    let dialled = shared.supervisor.tcp_target(inside.as_fd(), gateway, peer).ok()?;
    Some(Target {
        caller: shared.supervisor.caller(peer, [dialled, gateway]),
        ..Target::new(Protocol::Tcp, dialled, shared)
    })
}

/// Decides the connection, and makes it.
pub async fn dial(target: &Target, shared: &Shared) -> io::Result<TcpStream> {
    let tunnel = shared.proxy.tunnel(target);
    let addresses = target.admit(shared, tunnel.is_some()).await?;
    let connecting = async {
        match tunnel {
            Some(tunnel) => tunnel.open().await,
            None => connect(addresses).await,
        }
    };
    tokio::time::timeout(CONNECT_TIME, connecting).await?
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
        // An address rule opens the address under any name, but for one that a rule denies anything of.
        (Ok(Some(asked)), None) => {
            let named = Dial { name: Some(asked), address: None, ..dial };
            match shared.table.decide(named) {
                verdict @ Verdict::Denied(_) => Event::Decided(named, verdict),
                _ if shared
                    .inspector
                    .iter()
                    .flat_map(|inspector| inspector.rules_at(named))
                    .any(|rule| rule.effect == Effect::Deny) =>
                {
                    Event::WrongServerName(dial, Some(asked))
                }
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
