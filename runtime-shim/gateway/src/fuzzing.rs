//! Entry points for the fuzzers: the gateway's parsers, with bytes in place of sockets.

use std::io;
use std::sync::Arc;

use aee_plan::Plan;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, mpsc, watch};

use crate::dial::DialTarget;
pub use crate::hello::Hello;
use crate::in_force::PolicyInForce;
use crate::inspect::placeholder_watch::PlaceholderWatch;
use crate::inspect::{body, events, server, websocket};
use crate::location::{Location, Site};
use crate::protocols::fuzzing::UsageCounter;
pub use crate::protocols::fuzzing::{deleted_objects, ids_in_pack, rebuilt_fetch};
use crate::secret::{Needles, Scrubber};
use crate::{Inspection, Supervisor, TaskContext, dns, hello};

/// In a rehearsal nothing waits for the outside, so this many turns of the scheduler answer every request.
const SCHEDULER_TURNS: usize = 24;

/// A gateway that has no sockets.
pub struct Rig {
    runtime: Runtime,
    context: TaskContext,
}

impl Rig {
    /// `supervisor` must say that this is a rehearsal, so that nothing is resolved or dialled.
    pub fn new(plan: &Plan, inspection: Inspection, supervisor: Arc<dyn Supervisor>) -> io::Result<Self> {
        let in_force = PolicyInForce::new(plan, Some(inspection.into_inspector(plan)), supervisor);
        let closing = watch::channel(false).1;
        let busy = mpsc::channel(1).0;
        Ok(Self {
            runtime: Builder::new_current_thread().enable_time().build()?,
            context: TaskContext {
                refreshes: Arc::default(),
                policy: in_force.current(),
                in_force,
                closing,
                _busy: busy,
            },
        })
    }

    /// Returns the resolver's reply to a DNS message.
    pub fn look_up(&self, query: &[u8]) -> Option<Vec<u8>> {
        dns::answer(query, &self.context.policy.rules)
    }

    /// Reads the first bytes of a client that sends them in these two pieces.
    pub fn hello(&self, (first, second): (&[u8], &[u8])) -> io::Result<(Hello, Vec<u8>)> {
        self.runtime.block_on(hello::read(&mut first.chain(second)))
    }

    /// Returns the replies to a client that sends `requests` to `https://HOST`.
    pub fn converse(&self, host: &str, requests: &[u8]) -> io::Result<Vec<u8>> {
        let target = Arc::new(DialTarget::inspected(&Site::new(true, host, None)));
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().map_err(io::Error::other)?;
        let (mut client, stream) = tokio::io::duplex(usize::MAX);
        let mut replies = Vec::new();
        self.runtime.block_on(async {
            client.write_all(requests).await?;
            tokio::spawn(server::serve_http(Box::new(stream), target, true, self.context.clone(), permit));
            for _ in 0..SCHEDULER_TURNS {
                tokio::task::yield_now().await;
            }
            client.shutdown().await?;
            client.read_to_end(&mut replies).await
        })?;
        Ok(replies)
    }

    /// Counts the tokens in a stream of server-sent events, and returns the stream as it is passed on.
    pub fn events(&self, stream: &[u8]) -> io::Result<Vec<u8>> {
        let response =
            events::filter_stream(http::Response::new(body::full(stream.to_vec())), UsageCounter::default());
        Ok(self.runtime.block_on(response.into_body().collect())?.to_bytes().into())
    }
}

/// Returns the names of a path that rules are matched against, and the spelling of it that is sent.
pub fn path(raw: &str) -> Option<(Vec<String>, String)> {
    let location = Location::new(Site::default(), raw).ok()?;
    Some((location.path.clone(), location.encoded_path()))
}

/// Returns whether a client's WebSocket frames, which arrive in these pieces, hold the placeholder of `secret`.
pub fn holds_placeholder(secret: &str, pieces: &[&[u8]]) -> bool {
    let mut watch = PlaceholderWatch::new([secret].into_iter());
    pieces.iter().any(|piece| !watch.read(piece).is_empty())
}

/// Masks one secret in replies.
pub struct Masking(Arc<Needles>);

impl Masking {
    pub fn new(secret: &str) -> io::Result<Self> {
        Needles::new([secret.to_owned()].into_iter()).map(Arc::new).map(Self).map_err(io::Error::other)
    }

    /// Masks a body that arrives in these pieces.
    pub fn body(&self, pieces: &[&[u8]]) -> Vec<u8> {
        let mut scrubber = Scrubber::new(Arc::clone(&self.0));
        let mut passed = Vec::new();
        for piece in pieces {
            scrubber.push(piece);
            passed.extend(scrubber.release(false).0);
        }
        [passed, scrubber.release(true).0].concat()
    }

    /// Masks WebSocket frames that arrive in these pieces. An empty piece is the end of the stream.
    pub fn frames(&self, pieces: &[&[u8]]) -> io::Result<Vec<u8>> {
        let mut frames = websocket::FrameMasker::new(Arc::clone(&self.0));
        let mut passed = Vec::new();
        for mut piece in pieces.iter().map(|piece| piece.to_vec()) {
            frames.mask(&mut piece)?;
            passed.extend(piece);
        }
        Ok(passed)
    }
}
