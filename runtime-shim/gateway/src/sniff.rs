//! Guesses from a client's first bytes what it speaks, and leaves those bytes unread.

use std::time::Duration;

use tokio::net::TcpStream;

use crate::hello;
use crate::location::{HTTP_PORT, HTTPS_PORT};

/// A client that says nothing for this long is taken to wait for the server to speak.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_millis(500);
/// On the ports of HTTP, where no server speaks first, a client has longer.
const FIRST_BYTES_TIMEOUT_FOR_HTTP: Duration = Duration::from_secs(2);
const PEEKED_BYTES: usize = 4096;
/// This is how a ClientHello's ALPN list spells HTTP/1.1: the name's length, then the name.
const ALPN_HTTP1: &str = "\x08http/1.1";
/// This is an ALPN list of HTTP/2 alone, with the list's own length in front.
const ALPN_ONLY_H2: &str = "\x00\x03\x02h2";

#[derive(Clone, Copy, PartialEq)]
pub enum Speech {
    /// HTTP, with or without TLS.
    Http,
    /// TLS that does not say what it carries.
    Tls,
    Other,
}

pub async fn sniff(inside: &TcpStream, port: u16) -> Speech {
    let is_for_http = port == HTTP_PORT || port == HTTPS_PORT;
    let timeout = if is_for_http { FIRST_BYTES_TIMEOUT_FOR_HTTP } else { FIRST_BYTES_TIMEOUT };
    let mut bytes = [0; PEEKED_BYTES];
    let Ok(Ok(length)) = tokio::time::timeout(timeout, inside.peek(&mut bytes)).await else {
        return Speech::Other;
    };
    let bytes = bytes.get(..length).unwrap_or_default();
    let contains = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    match hello::opens_tls(bytes) {
        true if port == HTTPS_PORT || contains(ALPN_HTTP1) || contains(ALPN_ONLY_H2) => Speech::Http,
        true => Speech::Tls,
        false if contains(" HTTP/1.1\r\n") || contains(" HTTP/1.0\r\n") || contains("PRI * HTTP/2.0\r\n") => {
            Speech::Http
        }
        false => Speech::Other,
    }
}
