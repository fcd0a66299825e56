//! Runs a gateway that decides requests and never connects. Its policy is `rig.aee`.
//!
//! Each request that it allows is also put to the reference evaluator, which must agree.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use aee_gateway::fuzzing::Rig;
use aee_gateway::{Approvals, Authority, Event, Inspection, RequestDecision, Secret, Secrets, Supervisor};
use aee_lang::{Effect, Evaluator, Policy, Source};
use aee_plan::{Architecture, Caller, Plan};

use crate::contains_text;
use crate::policies::places;

pub const HOST: &str = "a.example";
pub const SECRET: &str = "s3cr3t-value";

pub static COMPILED: LazyLock<(Policy, Plan)> = LazyLock::new(|| {
    let compiled = aee_load::compile_text(include_str!("rig.aee"), Architecture::X86_64);
    (compiled.policy, compiled.plan.unwrap())
});

thread_local! {
    static SUPERVISOR: Arc<CheckingSupervisor> = Arc::default();
    pub static RIG: Rig = {
        let inspection = Inspection {
            authority: Authority::new().unwrap(),
            secrets: Secrets::new(vec![Secret::new("token", SECRET.as_bytes(), aee_gateway::Supply::Fixed).unwrap()]).into(),
            lockfiles: Arc::default(),
 definitions: Arc::default(),
            workspace: places().workspace,
            home: places().home,
        };
        Rig::new(&COMPILED.1, inspection, SUPERVISOR.with(Arc::clone)).unwrap()
    };
}

/// Sends raw HTTP requests, and checks that no reply leaks the secret. Returns whether any was allowed.
pub fn send(requests: &[u8]) -> bool {
    let replies = RIG.with(|rig| rig.converse(HOST, requests)).unwrap();
    assert!(!contains_text(&replies, SECRET) || contains_text(requests, "s3cr3t"));
    SUPERVISOR.with(|supervisor| supervisor.allowed.swap(0, Ordering::Relaxed)) > 0
}

/// Sends one POST request, and returns whether it was allowed.
pub fn post(path: &str, media_type: &str, body: &[u8]) -> bool {
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: {media_type}\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    send(&[head.as_bytes(), body].concat())
}

/// Panics unless the reference evaluator may allow `request` too. A request that no `expect` line could spell
/// is skipped. A handshake stands for every kind of request, of which one must be allowed.
pub fn assert_evaluator_allows(request: &str) {
    let Ok(meant) = aee_lang::request(&Source::new("", request)) else { return };
    let evaluator = Evaluator::new(&COMPILED.0, places());
    let mut decisions = meant.iter().map(|one| evaluator.decide(one));
    assert!(decisions.any(|one| one.effect == Effect::Allow || one.varies), "the gateway allowed {request}");
}

/// Stands in for the supervisor. It checks and counts the requests that the gateway allows.
#[derive(Default)]
struct CheckingSupervisor {
    allowed: AtomicUsize,
    approvals: Approvals,
}

impl Supervisor for CheckingSupervisor {
    fn record(&self, event: &Event<'_>) -> bool {
        if let Event::Request(RequestDecision { request, refusal: None, .. }) = event {
            assert_evaluator_allows(request);
            self.allowed.fetch_add(1, Ordering::Relaxed);
        }
        true
    }

    fn is_rehearsal(&self) -> bool {
        true
    }

    fn is_best_effort(&self) -> bool {
        false
    }

    fn is_learning(&self) -> bool {
        false
    }

    fn approvals(&self) -> &Approvals {
        &self.approvals
    }

    fn tcp_target(&self, _: BorrowedFd<'_>, _: SocketAddr, _: SocketAddr) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn udp_target(&self, _: SocketAddr, _: SocketAddr) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn caller(&self, _: SocketAddr, _: [SocketAddr; 2]) -> Option<Caller> {
        None
    }

    fn inbound_socket(&self, _: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
