//! Serves the sandbox's outward TCP connections: each is inspected, relayed as it is, or denied.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use aee_plan::{Dial, Effect, Protocol, Verdict};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::sync::OwnedSemaphorePermit;

use crate::dial::{DialTarget, Standing, dial, is_denial, report_unreachable};
use crate::hello::{self, Hello};
use crate::in_force::{LoadedPolicy, PolicyInForce};
use crate::relay::{Acceptor, relay, reset};
use crate::rules::{CloseSignal, NetworkRules};
use crate::sniff::{Speech, sniff};
use crate::traffic::{ConnectionReport, FarEnd};
use crate::{Event, TaskContext, inspect, lock, unnamed};

pub async fn serve(acceptor: Acceptor, context: TaskContext) {
    while let Some((inside, peer, permit)) = acceptor.next(&context).await {
        let context = context.refreshed();
        tokio::spawn(async move {
            match find_target(&inside, peer, &context.policy.rules) {
                Some(target) => serve_connection(inside, target, context, permit).await,
                None => reset(&inside),
            }
        });
    }
}

async fn serve_connection(
    inside: TcpStream,
    target: DialTarget,
    context: TaskContext,
    permit: OwnedSemaphorePermit,
) {
    let rules = Arc::clone(&context.policy.rules);
    let inspects = context.policy.inspects(target.dial())
        || (rules.supervisor.is_learning() && sniff(&inside, target.dialled.port()).await == Speech::Http);
    match rules.connect_table.decide(target.dial()) {
        Verdict::Allowed(_) | Verdict::Default if inspects => {
            if let Some(name) = &target.name {
                lock(&rules.names).pin(name);
            }
            inspect::server::serve(
                inside,
                Arc::new(DialTarget { inspected: true, ..target }),
                context,
                permit,
            )
            .await;
        }
        Verdict::Default if !rules.supervisor.is_rehearsal() => {
            serve_unnamed(inside, target, context, permit).await
        }
        _ => relay_connection(inside, Arc::new(target), context, permit).await,
    }
}

/// Serves a connection to a host and port that no rule names.
async fn serve_unnamed(
    inside: TcpStream,
    target: DialTarget,
    context: TaskContext,
    permit: OwnedSemaphorePermit,
) {
    let supervisor = Arc::clone(&context.policy.rules.supervisor);
    let asks = supervisor.asks_when_undecided();
    match sniff(&inside, target.dialled.port()).await {
        Speech::Tls | Speech::Other if asks => match unnamed::wait_for_rules(&target, &context).await {
            Ok(decided) => {
                // An approval for this one connection lasts until a reload denies it outright.
                let target = Arc::new(target);
                let leased = Arc::clone(&target);
                let is_renewed = move |new: &LoadedPolicy| {
                    !matches!(new.rules.connect_table.decide(leased.dial()), Verdict::Denied(_))
                };
                let Some(lease) = context.lease(&CloseSignal::default(), is_renewed) else {
                    return reset(&inside);
                };
                tokio::select! {
                    () = relay_connection(inside, target, decided, permit) => {}
                    () = lease.ended() => {}
                }
            }
            Err(why) => {
                supervisor.record(&Event::Refused(target.dial(), &why.to_string()));
                reset(&inside);
            }
        },
        Speech::Http | Speech::Tls => {
            let target = Arc::new(DialTarget { inspected: true, standing: Standing::Unnamed, ..target });
            if !unnamed::answer_requests(inside, Arc::clone(&target), context, permit).await {
                supervisor.record(&Event::Decided(target.dial(), Verdict::Default));
            }
        }
        Speech::Other => {
            supervisor.record(&Event::Decided(target.dial(), Verdict::Default));
            reset(&inside);
        }
    }
}

/// Tells a client that speaks HTTP why its connection was denied, and resets any other. That denial has been recorded.
async fn explain_denial(
    inside: TcpStream,
    target: &DialTarget,
    why: &io::Error,
    context: TaskContext,
    permit: OwnedSemaphorePermit,
) {
    let rules = &context.policy.rules;
    if rules.supervisor.is_rehearsal() || sniff(&inside, target.dialled.port()).await == Speech::Other {
        return reset(&inside);
    }
    let dial = target.dial();
    let message = match rules.connect_table.decide(dial) {
        Verdict::Denied(origin) => format!("denied {dial} by {origin}"),
        Verdict::Allowed(_) | Verdict::Default => format!("denied {dial}: {why}"),
    };
    let denied = DialTarget {
        standing: Standing::Denied(message),
        ..DialTarget::new(Protocol::Tcp, target.dialled, rules)
    };
    unnamed::answer_requests(inside, Arc::new(denied), context, permit).await;
}

async fn relay_connection(
    inside: TcpStream,
    target: Arc<DialTarget>,
    context: TaskContext,
    permit: OwnedSemaphorePermit,
) {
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
    if let Err(error) = &outside
        && is_denial(error)
    {
        return explain_denial(inside, &target, error, context, permit).await;
    }
    let Some((outside, lease)) = outside.ok().zip(context.lease(&CloseSignal::default(), is_renewed)) else {
        return reset(&inside);
    };
    let charge_upload = |bytes| rules.charge_upload(bytes, None).is_ok();
    relay(
        inside,
        outside,
        context,
        &lease,
        ConnectionReport::new(FarEnd::Dialled(Arc::clone(&target)), &rules.supervisor),
        async |from| check_server_name(from, &target, &in_force).await,
        charge_upload,
    )
    .await;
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
/// one that some `deny`, `ask` or `label` is about.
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
    (is_held
        || !rules.new_sources_for(named, false).is_empty()
        || inspected_rules.any(|rule| rule.effect == Effect::Deny))
    .then_some(wrong)
}
