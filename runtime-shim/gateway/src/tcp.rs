//! Outward TCP connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use aee_plan::{Dial, Effect, Protocol, Verdict};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::task::JoinSet;

use crate::dial::{Target, report};
use crate::hello::{self, Hello};
use crate::relay::{Acceptor, relay, reset};
use crate::rules::{Cut, InForce, OVERTAKEN};
use crate::{Context, Event, Shared, inspect, lock};

/// How long one address has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIME: Duration = Duration::from_secs(120);
const FIRST_WORD_TIME: Duration = Duration::from_millis(500);

pub async fn serve(acceptor: Acceptor, context: Context) {
    while let Some((inside, peer, permit)) = acceptor.next(&context).await {
        let context = context.refreshed();
        tokio::spawn(async move {
            let shared = Arc::clone(&context.shared);
            let Some(target) = target(&inside, peer, &shared) else { return reset(&inside) };
            let inspects = shared.inspects(target.dial())
                || (shared.supervisor.is_learning() && speaks_http(&inside, target.dialled.port()).await);
            if inspects && !matches!(shared.table.decide(target.dial()), Verdict::Denied(_)) {
                target.name.iter().for_each(|name| lock(&shared.names).keep(name));
                return inspect::server::serve(inside, Target { inspected: true, ..target }, context, permit)
                    .await;
            }
            pass(inside, Arc::new(target), context).await;
            drop(permit);
        });
    }
}

async fn pass(inside: TcpStream, target: Arc<Target>, context: Context) {
    let (shared, in_force, leased) =
        (Arc::clone(&context.shared), Arc::clone(&context.in_force), Arc::clone(&target));
    let is_renewed = move |new: &Shared| {
        let asked = lock(&leased.history).server_name.clone();
        leased.is_admitted(new)
            && !new.inspects(leased.dial())
            && asked.is_none_or(|asked| objection(leased.dial(), &asked, new).is_none())
    };
    let outside = dial(&target, &shared).await.inspect_err(|error| report(error, &target, &shared));
    let Some((outside, lease)) = outside.ok().zip(context.lease(&Cut::default(), is_renewed)) else {
        return reset(&inside);
    };
    let spend = |bytes| shared.spend(bytes, None).is_ok();
    relay(inside, outside, context, &lease, async |from| opening(from, &target, &in_force).await, spend)
        .await;
}

/// Goes by the first bytes. A client that waits for the server to speak is not one of HTTP.
async fn speaks_http(inside: &TcpStream, port: u16) -> bool {
    let mut bytes = [0; 4096];
    let Ok(Ok(length)) = tokio::time::timeout(FIRST_WORD_TIME, inside.peek(&mut bytes)).await else {
        return port == 80 || port == 443;
    };
    let bytes = bytes.get(..length).unwrap_or_default();
    let holds = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    match hello::opens_tls(bytes) {
        true => port == 443 || holds("\x08http/1.1") || holds("\x00\x03\x02h2"),
        false => holds(" HTTP/1.1\r\n"),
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
            None => connect(addresses).await.inspect(|stream| {
                lock(&target.history).addresses.extend(stream.peer_addr().map(|peer| peer.ip()));
            }),
        }
    };
    let stream = tokio::time::timeout(CONNECT_TIME, connecting).await??;
    if shared.newer().is_some_and(|newer| !target.is_admitted(&newer)) {
        shared.supervisor.record(&Event::Refused(target.dial(), OVERTAKEN));
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, OVERTAKEN));
    }
    Ok(stream)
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
async fn opening(from: &mut ReadHalf<'_>, target: &Target, in_force: &InForce) -> io::Result<Vec<u8>> {
    let (hello, bytes) = hello::read(from).await?;
    let (dial, shared) = (target.dial(), in_force.current());
    let event = match &hello {
        Hello::NotTls => None,
        Hello::Unreadable => Some(Event::WrongServerName(dial, None)),
        Hello::Tls(asked) => {
            lock(&target.history).server_name.clone_from(asked);
            asked.as_deref().and_then(|asked| objection(dial, asked, &shared))
        }
    };
    let Some(event) = event else { return Ok(bytes) };
    shared.supervisor.record(&event);
    Err(io::ErrorKind::PermissionDenied.into())
}

/// An address rule opens the address under any name, but for one that a rule denies or holds anything of.
fn objection<'a>(dial: Dial<'a>, asked: &'a str, shared: &'a Shared) -> Option<Event<'a>> {
    let (wrong, named) =
        (Event::WrongServerName(dial, Some(asked)), Dial { name: Some(asked), address: None, ..dial });
    if let Some(name) = dial.name {
        return (asked != name).then_some(wrong);
    } else if let verdict @ Verdict::Denied(_) = shared.table.decide(named) {
        return Some(Event::Decided(named, verdict));
    }
    let mut rules = shared.inspector.iter().flat_map(|inspector| inspector.kinds_at(named));
    let is_held = shared.asking(named).is_some() && shared.asking(dial).is_none();
    (is_held || rules.any(|rule| rule.effect == Effect::Deny)).then_some(wrong)
}
