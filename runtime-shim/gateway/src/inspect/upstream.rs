//! Makes and pools the connections to the real server. The gateway negotiates the HTTP version with each side
//! separately.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use http::{Request, Response, Uri, Version};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsConnector;

use super::body::Body;
use super::outcome::OutcomeReport;
use super::{Inspector, verify};
use crate::dial::{DialTarget, dial};
use crate::rules::NetworkRules;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Implements `AsyncWrite` for a wrapper whose field `stream` does the work.
macro_rules! write_through {
    ($wrapper:ty) => {
        impl AsyncWrite for $wrapper {
            fn poll_write(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.stream).poll_write(cx, bytes)
            }

            fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_flush(cx)
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_shutdown(cx)
            }
        }
    };
}
pub(super) use write_through;

/// An HTTP client that leads to one host and port, whatever a request's URI says.
pub struct Upstream {
    connector: Connector,
    /// The first client negotiates the version, the second is for upgrades, and the third for HTTP/2 without
    /// TLS.
    clients: [OnceLock<Client<Connector, Body>>; 3],
}

impl Upstream {
    pub fn new(rules: &Arc<NetworkRules>, inspector: &Arc<Inspector>, target: &Arc<DialTarget>) -> Self {
        let rules = Arc::clone(rules);
        let inspector = Arc::clone(inspector);
        let target = Arc::clone(target);
        Self {
            connector: Connector { rules, inspector, target, upgrades: false },
            clients: Default::default(),
        }
    }

    pub fn target(&self) -> Arc<DialTarget> {
        Arc::clone(&self.connector.target)
    }

    /// Sends the request as `send` does, and tells `report` of it and of the reply's head.
    pub(super) async fn send_counted(
        &self,
        request: Request<Body>,
        report: Option<&Arc<OutcomeReport>>,
    ) -> io::Result<Response<Incoming>> {
        let Some(report) = report else { return self.send(request).await };
        let result = self.send(report.count_request(request)).await;
        match result.as_ref().map_err(io::Error::kind) {
            Ok(response) => report.note_reply_head(response),
            Err(io::ErrorKind::NotConnected | io::ErrorKind::PermissionDenied) => report.note_unsent(),
            Err(_) => {}
        }
        result
    }

    /// Sends the request, and never follows a redirect. The error is the innermost cause, of the kind
    /// `NotConnected` if nothing was sent.
    pub async fn send(&self, mut request: Request<Body>) -> io::Result<Response<Incoming>> {
        let upgrades = request.headers().contains_key(http::header::UPGRADE);
        let plain_h2 = request.version() == Version::HTTP_2 && request.uri().scheme_str() == Some("http");
        *request.version_mut() = Version::HTTP_11;
        let [usual, upgrading, plain] = &self.clients;
        let client = if upgrades {
            upgrading
        } else if plain_h2 {
            plain
        } else {
            usual
        };
        let client = client.get_or_init(|| {
            let mut builder = Client::builder(TokioExecutor::new());
            builder.pool_timer(TokioTimer::new()).http1_title_case_headers(true).http2_only(plain_h2);
            builder.build(Connector { upgrades, ..self.connector.clone() })
        });
        client.request(request).await.map_err(|error| {
            let top: &dyn std::error::Error = &error;
            let cause = std::iter::successors(Some(top), |error| error.source()).last().unwrap_or(top);
            let kind = cause.downcast_ref::<io::Error>().map_or(io::ErrorKind::Other, io::Error::kind);
            let is_unsent = error.is_connect() && kind != io::ErrorKind::PermissionDenied;
            io::Error::new(if is_unsent { io::ErrorKind::NotConnected } else { kind }, cause.to_string())
        })
    }
}

#[derive(Clone)]
struct Connector {
    rules: Arc<NetworkRules>,
    inspector: Arc<Inspector>,
    target: Arc<DialTarget>,
    upgrades: bool,
}

impl Connector {
    async fn open(self, uri: Uri) -> io::Result<TokioIo<UpstreamStream>> {
        let stream = dial(&self.target, &self.rules).await?;
        stream.set_nodelay(true)?;
        if uri.scheme_str() == Some("http") {
            return Ok(TokioIo::new(UpstreamStream { stream: Box::new(stream), h2: false }));
        }
        let configs = self
            .inspector
            .tls_configs
            .get_or_init(verify::configs)
            .as_ref()
            .map_err(|error| io::Error::other(error.to_string()))?;
        let config = if self.upgrades { &configs.http1 } else { &configs.http1_or_2 };
        let name = ServerName::try_from(uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned())
            .map_err(io::Error::other)?;
        let stream =
            TlsConnector::from(Arc::clone(config)).connect(name, stream).await.map_err(verify::explain)?;
        let h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(TokioIo::new(UpstreamStream { stream: Box::new(stream), h2 }))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<UpstreamStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().open(uri))
    }
}

struct UpstreamStream {
    stream: Box<dyn Stream>,
    h2: bool,
}

impl Connection for UpstreamStream {
    fn connected(&self) -> Connected {
        if self.h2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl AsyncRead for UpstreamStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Many servers close without telling TLS. HTTP's own framing still shows a reply that was cut.
        match ready!(Pin::new(&mut self.stream).poll_read(cx, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => Poll::Ready(other),
        }
    }
}

write_through!(UpstreamStream);
