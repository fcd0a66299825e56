//! Tunnels connections through the proxy in the shim's own `HTTPS_PROXY`. The proxy's address and password
//! stay outside the sandbox.

use std::io;
use std::net::SocketAddr;

use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::location::HTTP_PORT;

const MAX_REPLY_BYTES: usize = 16 << 10;
const MAX_REPLY_HEADERS: usize = 64;

pub struct Proxy {
    matcher: Matcher,
    /// The setting is there but cannot be read. Dialling directly would bypass it.
    broken: bool,
}

/// A `CONNECT` tunnel that has not been opened yet.
pub struct Tunnel {
    /// This is `None` if the proxy's setting or the target is unusable. Opening the tunnel then fails.
    proxy: Option<Intercept>,
    authority: String,
}

/// Reads a variable under its name in upper or lower case. An empty one counts as unset.
fn env_setting(name: &str) -> Option<String> {
    [name, &name.to_lowercase()]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

/// Returns the variables to keep from the sandbox: they hold the proxy's password, and would lead tools away
/// from the gateway.
pub fn proxy_variables() -> impl Iterator<Item = String> {
    let names =
        env_setting("HTTPS_PROXY").into_iter().flat_map(|_| ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"]);
    names.flat_map(|name| [name.to_owned(), name.to_lowercase()])
}

impl Proxy {
    pub fn from_env() -> Self {
        let address = env_setting("HTTPS_PROXY");
        let matcher = |address: &str| Matcher::builder().https(address);
        let unreadable = |address: &str| {
            matcher(address).build().intercept(&http::Uri::from_static("https://probe.example")).is_none()
        };
        let broken = address.as_deref().is_some_and(unreadable);
        let address =
            if broken { "http://unreadable.invalid" } else { address.as_deref().unwrap_or_default() };
        Self { matcher: matcher(address).no(env_setting("NO_PROXY").unwrap_or_default()).build(), broken }
    }

    /// Returns the tunnel to a target, or `None` for a direct connection. The host's loopback is never behind
    /// a proxy.
    pub fn tunnel(&self, name: Option<&str>, dialled: SocketAddr) -> Option<Tunnel> {
        let authority = match name {
            Some(name) => format!("{name}:{}", dialled.port()),
            None if dialled.ip().is_loopback() => return None,
            None => dialled.to_string(),
        };
        let proxy = match format!("https://{authority}").parse() {
            Ok(uri) => Some(self.matcher.intercept(&uri)?),
            Err(_) => None,
        };
        Some(Tunnel { proxy: proxy.filter(|_| !self.broken), authority })
    }
}

impl Tunnel {
    pub async fn open(&self) -> io::Result<TcpStream> {
        let proxy = self.proxy.as_ref().filter(|proxy| proxy.uri().scheme_str() == Some("http"));
        let proxy = proxy.ok_or_else(|| {
            io::Error::other("HTTPS_PROXY must have the form http://[USER:PASSWORD@]HOST:PORT")
        })?;
        let host = proxy.uri().host().unwrap_or_default().trim_matches(['[', ']']);
        let connected = TcpStream::connect((host, proxy.uri().port_u16().unwrap_or(HTTP_PORT))).await;
        let mut stream =
            connected.map_err(|error| io::Error::other(format!("the proxy in HTTPS_PROXY: {error}")))?;
        let credentials = proxy.basic_auth().and_then(|value| value.to_str().ok());
        let credentials =
            credentials.map_or_else(String::new, |value| format!("Proxy-Authorization: {value}\r\n"));
        stream
            .write_all(
                format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n{credentials}\r\n", self.authority).as_bytes(),
            )
            .await?;

        // The reply is read a byte at a time, because whatever follows it is the server's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\n\r\n") && !reply.ends_with(b"\n\n") && reply.len() < MAX_REPLY_BYTES {
            reply.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_REPLY_HEADERS];
        let mut parsed = httparse::Response::new(&mut headers);
        match parsed.parse(&reply).ok().filter(httparse::Status::is_complete).and(parsed.code) {
            Some(200..=299) => Ok(stream),
            Some(status) => Err(io::Error::other(format!("the proxy in HTTPS_PROXY answered {status}"))),
            None => Err(io::Error::other("the proxy in HTTPS_PROXY did not answer in HTTP")),
        }
    }
}
