//! Posts one batch to the collector, over a connection that is kept open.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aee_gateway::Proxy;
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::Position;

use crate::collector::Collector;
use crate::encoding;

/// This is the default of OpenTelemetry's own exporters.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The specification forbids trying again after any other status.
const RETRYABLE_STATUSES: [StatusCode; 4] = [
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];
const USER_AGENT: &str = concat!("aee/", env!("CARGO_PKG_VERSION"));

/// Why a batch has not arrived whole.
#[derive(Debug, thiserror::Error)]
pub enum PostError {
    #[error(transparent)]
    Connection(#[from] io::Error),
    #[error("it answered with status {}", .status.as_u16())]
    Busy { status: StatusCode, retry_after: Option<Duration> },
    #[error("it answered with status {}", .0.as_u16())]
    Refused(StatusCode),
    #[error("it rejected {0} of a batch")]
    PartlyRejected(u64),
}

pub struct Client {
    collector: Collector,
    headers: HeaderMap,
    /// Reading the host's trust store takes a while, so it waits for the first connection.
    tls: Option<TlsConnector>,
    connection: Option<SendRequest<Full<Bytes>>>,
}

impl Client {
    pub fn new(collector: Collector, mut headers: HeaderMap) -> Self {
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self { collector, headers, tls: None, connection: None }
    }

    pub async fn post(&mut self, body: Bytes) -> Result<(), PostError> {
        let response = tokio::time::timeout(REQUEST_TIMEOUT, self.exchange(body)).await;
        let (head, body) = response.map_err(|_| no_answer())??;
        match head.status {
            status if status.is_success() => match encoding::rejected_records(&body) {
                0 => Ok(()),
                rejected => Err(PostError::PartlyRejected(rejected)),
            },
            status if RETRYABLE_STATUSES.contains(&status) => {
                Err(PostError::Busy { status, retry_after: retry_after(&head.headers, SystemTime::now()) })
            }
            status => Err(PostError::Refused(status)),
        }
    }

    async fn exchange(&mut self, body: Bytes) -> io::Result<(http::response::Parts, Bytes)> {
        let url = &self.collector.0;
        let mut request = Request::post(&url[Position::BeforePath..Position::AfterQuery])
            .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
            .body(Full::new(body))
            .map_err(io::Error::other)?;
        request.headers_mut().extend(self.headers.clone());
        let mut connection = self.usable_connection().await?;
        let (head, body) = connection.send_request(request).await.map_err(io::Error::other)?.into_parts();
        // The status has said what became of the batch, even if the rest cannot be read.
        let Ok(body) = Limited::new(body, MAX_RESPONSE_BYTES).collect().await else {
            return Ok((head, Bytes::new()));
        };
        self.connection = Some(connection);
        Ok((head, body.to_bytes()))
    }

    async fn usable_connection(&mut self) -> io::Result<SendRequest<Full<Bytes>>> {
        if let Some(mut kept) = self.connection.take()
            && kept.ready().await.is_ok()
        {
            return Ok(kept);
        }
        let url = &self.collector.0;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let port = url.port_or_known_default().unwrap_or_default();
        if url.scheme() == "http" {
            return speak_http(connect_directly(&host, port).await?).await;
        }
        let stream = connect_by_proxy_if_set(&host, port).await?;
        let name = ServerName::try_from(host).map_err(io::Error::other)?;
        let tls = match &mut self.tls {
            Some(tls) => tls,
            unset => unset.insert(
                Arc::clone(&aee_gateway::tls_client_configs().map_err(io::Error::other)?.http1).into(),
            ),
        };
        speak_http(tls.connect(name, stream).await?).await
    }
}

pub fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it did not answer in time")
}

async fn connect_directly(host: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true).map(|()| stream)
}

async fn connect_by_proxy_if_set(host: &str, port: u16) -> io::Result<TcpStream> {
    let (name, address) = match host.parse::<IpAddr>() {
        Ok(address) => (None, address),
        Err(_) if host == "localhost" => (None, Ipv4Addr::LOCALHOST.into()),
        Err(_) => (Some(host), Ipv4Addr::UNSPECIFIED.into()),
    };
    match Proxy::from_env().tunnel(name, (address, port).into()) {
        Some(tunnel) => tunnel.open().await,
        None => connect_directly(host, port).await,
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Reads `Retry-After`, which is a number of seconds or a date.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    text.parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(now).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let seconds = |text| {
            let headers = HeaderMap::from_iter([(header::RETRY_AFTER, HeaderValue::from_static(text))]);
            retry_after(&headers, SystemTime::UNIX_EPOCH).map(|wait| wait.as_secs())
        };
        assert_eq!(["7", "Thu, 01 Jan 1970 00:01:00 GMT", "-1"].map(seconds), [Some(7), Some(60), None]);
    }
}
