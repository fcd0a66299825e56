//! Serves the sandbox's outward TCP connections: each is inspected, relayed as it is, or reset.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use aee_plan::{Dial, Effect, Protocol, Verdict};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;

use crate::dial::{DialTarget, dial, report_unreachable};
use crate::hello::{self, Hello};
use crate::in_force::{LoadedPolicy, PolicyInForce};
use crate::location::{HTTP_PORT, HTTPS_PORT};
use crate::relay::{Acceptor, relay, reset};
use crate::rules::{CloseSignal, NetworkRules};
use crate::{Event, TaskContext, inspect, lock};

const FIRST_BYTES_TIMEOUT: Duration = Duration::from_millis(500);
const PEEKED_BYTES: usize = 4096;
/// This is how a ClientHello's ALPN list spells HTTP/1.1: the name's length, then the name.
const ALPN_HTTP1: &str = "\x08http/1.1";
/// This is an ALPN list of HTTP/2 alone, with the list's own length in front.
const ALPN_ONLY_H2: &str = "\x00\x03\x02h2";

pub async fn serve(acceptor: Acceptor, context: TaskContext) {
    while let Some((inside, peer, permit)) = acceptor.next(&context).await {
        let context = context.refreshed();
        tokio::spawn(async move {
            let rules = Arc::clone(&context.policy.rules);
            let Some(target) = find_target(&inside, peer, &rules) else { return reset(&inside) };
            let inspects = context.policy.inspects(target.dial())
                || (rules.supervisor.is_learning() && speaks_http(&inside, target.dialled.port()).await);
            if inspects && !matches!(rules.connect_table.decide(target.dial()), Verdict::Denied(_)) {
                if let Some(name) = &target.name {
                    lock(&rules.names).pin(name);
                }
                return inspect::server::serve(
                    inside,
                    DialTarget { inspected: true, ..target },
                    context,
                    permit,
                )
                .await;
            }
            relay_connection(inside, Arc::new(target), context).await;
            drop(permit);
        });
    }
}

async fn relay_connection(inside: TcpStream, target: Arc<DialTarget>, context: TaskContext) {
    let rules = Arc::clone(&context.policy.rules);
    let in_force = Arc::clone(&context.in_force);
    let leased = Arc::clone(&target);
    let is_renewed = move |new: &LoadedPolicy| {
        let asked = lock(&leased.history).server_name.clone();
        leased.is_admitted(&new.rules)
            && !new.inspects(leased.dial())
            && asked.is_none_or(|asked| server_name_refusal(leased.dial(), &asked, new).is_none())
    };
    let outside = dial(&target, &rules).await.inspect_err(|error| report_unreachable(error, &target, &rules));
    let Some((outside, lease)) = outside.ok().zip(context.lease(&CloseSignal::default(), is_renewed)) else {
        return reset(&inside);
    };
    let charge_upload = |bytes| rules.charge_upload(bytes, None).is_ok();
    relay(
        inside,
        outside,
        context,
        &lease,
        async |from| check_server_name(from, &target, &in_force).await,
        charge_upload,
    )
    .await;
}

/// Guesses from the client's first bytes whether it speaks HTTP. A client that waits for the server to speak
/// does not, unless the port is 80 or 443.
async fn speaks_http(inside: &TcpStream, port: u16) -> bool {
    let mut bytes = [0; PEEKED_BYTES];
    let Ok(Ok(length)) = tokio::time::timeout(FIRST_BYTES_TIMEOUT, inside.peek(&mut bytes)).await else {
        return port == HTTP_PORT || port == HTTPS_PORT;
    };
    let bytes = bytes.get(..length).unwrap_or_default();
    let contains = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    match hello::opens_tls(bytes) {
        true => port == HTTPS_PORT || contains(ALPN_HTTP1) || contains(ALPN_ONLY_H2),
        false => contains(" HTTP/1.1\r\n"),
    }
}

fn find_target(inside: &TcpStream, peer: SocketAddr, rules: &NetworkRules) -> Option<DialTarget> {
    let gateway = inside.local_addr().ok()?;
    let dialled = rules.supervisor.tcp_target(inside.as_fd(), gateway, peer).ok()?;
    Some(DialTarget {
        caller: rules.supervisor.caller(peer, [dialled, gateway]),
        ..DialTarget::new(Protocol::Tcp, dialled, rules)
    })
}

/// Reads the client's first bytes. If they open TLS, nothing passes until the server name is checked:
/// one address often serves many names, and the server goes by this one.
async fn check_server_name(
    from: &mut ReadHalf<'_>,
    target: &DialTarget,
    in_force: &PolicyInForce,
) -> io::Result<Vec<u8>> {
    let (hello, bytes) = hello::read(from).await?;
    let dial = target.dial();
    let policy = in_force.current();
    let event = match &hello {
        Hello::NotTls => None,
        Hello::Unreadable => Some(Event::WrongServerName(dial, None)),
        Hello::Tls(asked) => {
            lock(&target.history).server_name.clone_from(asked);
            asked.as_deref().and_then(|asked| server_name_refusal(dial, asked, &policy))
        }
    };
    let Some(event) = event else { return Ok(bytes) };
    policy.rules.supervisor.record(&event);
    Err(io::ErrorKind::PermissionDenied.into())
}

/// Returns the event that refuses the TLS server name `asked`, or `None` if it may pass.
///
/// A client that dialled a name must ask for that name. A rule on an address opens it under any name, except
/// one that some `deny` or `ask` rule is about.
fn server_name_refusal<'a>(dial: Dial<'a>, asked: &'a str, policy: &'a LoadedPolicy) -> Option<Event<'a>> {
    let LoadedPolicy { rules, inspector } = policy;
    let wrong = Event::WrongServerName(dial, Some(asked));
    let named = Dial { name: Some(asked), address: None, ..dial };
    if let Some(name) = dial.name {
        return (asked != name).then_some(wrong);
    } else if let verdict @ Verdict::Denied(_) = rules.connect_table.decide(named) {
        return Some(Event::Decided(named, verdict));
    }
    let mut inspected_rules = inspector.iter().flat_map(|inspector| inspector.rule_kinds_at(named));
    let is_held = rules.ask_rule_for(named).is_some() && rules.ask_rule_for(dial).is_none();
    (is_held || inspected_rules.any(|rule| rule.effect == Effect::Deny)).then_some(wrong)
}
