//! Serves one connection of the sandbox, in HTTP/1.1 or HTTP/2, with or without TLS.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use aee_plan::Verdict;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::LazyConfigAcceptor;

use super::head::{MAX_HEAD_BYTES, MAX_HEADERS};
use super::recent_bytes::RecentBytes;
use super::upstream::Stream;
use super::{Connection, Inspector, exchange};
use crate::dial::{DialTarget, Standing};
use crate::in_force::LoadedPolicy;
use crate::rules::{CloseSignal, NetworkRules};
use crate::{Event, lock};

const MAX_STREAMS: u32 = 128;
/// The HTTP/2 flow-control window of one stream. The connection's window has room for every stream's, or
/// those that wait their turn would starve the rest.
const STREAM_WINDOW: u32 = 256 << 10;

pub async fn serve(
    inside: TcpStream,
    target: Arc<DialTarget>,
    context: crate::TaskContext,
    permit: OwnedSemaphorePermit,
) {
    let LoadedPolicy { rules, inspector: Some(inspector) } = context.policy.clone() else { return };
    let _ = inside.set_nodelay(true);
    let mut first = [0];
    if !matches!(inside.peek(&mut first).await, Ok(1)) {
        return;
    }
    let secure = first == [crate::hello::HANDSHAKE];
    let stream: Box<dyn Stream> = match secure {
        true => match accept_tls(inside, &target, &rules, &inspector).await {
            Some(stream) => Box::new(stream),
            None => return,
        },
        false => Box::new(inside),
    };
    serve_http(stream, target, secure, context, permit).await;
}

/// Answers the requests on `stream`, which is inside any TLS.
pub async fn serve_http(
    stream: Box<dyn Stream>,
    target: Arc<DialTarget>,
    secure: bool,
    context: crate::TaskContext,
    permit: OwnedSemaphorePermit,
) {
    let rules = Arc::clone(&context.policy.rules);
    let dial = target.dial();
    let recent_bytes = RecentBytes::default();
    let close_signal = CloseSignal::default();
    let leased = Arc::clone(&target);
    let lease =
        context.lease(&close_signal, move |new| match new.rules.connect_table.decide(leased.dial()) {
            Verdict::Default => leased.standing == Standing::Unnamed || new.inspects(leased.dial()),
            verdict => verdict.is_allowed(),
        });
    let connection = Connection::new(
        context,
        Arc::clone(&target),
        secure,
        (recent_bytes.clone(), close_signal, Arc::new(permit)),
    );
    let Some((connection, lease)) = connection.map(Arc::new).map(Mutex::new).zip(lease) else { return };

    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .auto_date_header(false)
        .title_case_headers(true)
        .max_headers(MAX_HEADERS)
        .max_buf_size(2 * MAX_HEAD_BYTES);
    builder
        .http2()
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(2 * MAX_STREAMS * STREAM_WINDOW)
        .max_header_list_size(2 * MAX_HEAD_BYTES as u32);
    let service = service_fn(|request| {
        let mut latest = lock(&connection);
        if let Some(refreshed) = latest.refreshed() {
            *latest = Arc::new(refreshed);
        }
        let connection = Arc::clone(&latest);
        async move { Ok::<_, Infallible>(exchange::answer(&connection, request).await) }
    });
    let served = tokio::select! {
        biased;
        () = lease.ended() => return,
        served = builder.serve_connection_with_upgrades(TokioIo::new(RecordingStream { stream, recent_bytes }), service) => served,
    };
    if let Err(error) = served
        && target.standing == Standing::Named
        && let Some(error) = error.downcast_ref::<hyper::Error>().filter(|error| error.is_parse())
    {
        let why = format!(
            "its host is inspected, so only valid HTTP passes, with at most {MAX_HEADERS} headers of {} KiB: {error}",
            MAX_HEAD_BYTES >> 10
        );
        rules.supervisor.record(&Event::Refused(dial, &why));
    }
}

/// Ends TLS with a certificate for the host that was dialled. Returns `None` if the client asks for another,
/// or if the handshake fails.
async fn accept_tls(
    inside: TcpStream,
    target: &DialTarget,
    rules: &NetworkRules,
    inspector: &Inspector,
) -> Option<impl Stream + use<>> {
    let dial = target.dial();
    // For a host that is not allowed, the caller records the connection's denial instead.
    let refuse = |event: Event<'_>| target.standing == Standing::Named && rules.supervisor.record(&event);
    let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), inside).await;
    let hello = hello.inspect_err(|_| _ = refuse(Event::WrongServerName(dial, None))).ok()?;
    let asked = crate::hello::server_name(&hello.client_hello());
    let address = dial.address.map(|(address, _)| address);
    let dialled_name =
        dial.name.or(address.filter(|address| aee_plan::LOCALHOST.contains(address)).map(|_| "localhost"));
    if asked.is_some() && asked.as_deref() != dialled_name {
        refuse(Event::WrongServerName(dial, asked.as_deref()));
        return None;
    }
    let host = asked.or(dial.name.map(str::to_owned)).or(address.map(|address| address.to_string()))?;
    let accepted = async { hello.into_stream(inspector.authority.server_config(&host)?).await }.await;
    if let Some(error) = accepted.as_ref().err().filter(|error| error.kind() == io::ErrorKind::InvalidData) {
        let why = format!(
            "its host is inspected, and TLS with the gateway failed ({error}); a program with its own trust store needs $SSL_CERT_FILE added to it"
        );
        refuse(Event::Refused(dial, &why));
    }
    accepted.ok()
}

/// A stream that copies what is read from it into `recent_bytes`.
struct RecordingStream {
    stream: Box<dyn Stream>,
    recent_bytes: RecentBytes,
}

impl AsyncRead for RecordingStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.recent_bytes.add(buffer.filled().get(before..).unwrap_or_default());
        Poll::Ready(Ok(()))
    }
}

super::upstream::write_through!(RecordingStream);
