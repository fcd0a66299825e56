//! Reads a client's first bytes and, if they open TLS, the server name (SNI) in its ClientHello.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_HELLO_BYTES: usize = 64 << 10;
const USUAL_HELLO_BYTES: usize = 2048;
/// A record's header and the first byte of its body are enough to recognise TLS.
const SNIFFED_BYTES: usize = 6;

// These are TLS's content types, which make the first byte of a record.
const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;

const CLIENT_HELLO: u8 = 1;
const ALERT_LEVEL_WARNING: u8 = 1;
/// No server takes a record with a higher major version for TLS.
const MAX_MAJOR_VERSION: u8 = 15;

/// What a connection's first bytes turned out to be.
#[derive(Debug, PartialEq)]
pub enum Hello {
    NotTls,
    /// The bytes open TLS, but hold no ClientHello that can be parsed.
    Unreadable,
    /// A ClientHello, with its server name in lower case if it gives one.
    Tls(Option<String>),
}

/// Reads until the kind of connection is known. Also returns all the bytes that it read.
pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<(Hello, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(USUAL_HELLO_BYTES);
    let undecided = |bytes: &[u8]| {
        bytes.len() < SNIFFED_BYTES
            && matches!(
                bytes,
                [] | [CHANGE_CIPHER_SPEC..=APPLICATION_DATA]
                    | [CHANGE_CIPHER_SPEC..=APPLICATION_DATA, 0..=MAX_MAJOR_VERSION, ..]
            )
    };
    while undecided(&bytes) && from.read_buf(&mut bytes).await? > 0 {}
    if !opens_tls(&bytes) {
        return Ok((Hello::NotTls, bytes));
    }
    let mut parser = rustls::server::Acceptor::default();
    let mut parsed = 0;
    while bytes.len() < MAX_HELLO_BYTES {
        if parsed == bytes.len() && from.read_buf(&mut bytes).await? == 0 {
            break;
        }
        let Ok(taken @ 1..) = parser.read_tls(&mut bytes.get(parsed..).unwrap_or_default()) else { break };
        parsed += taken;
        match parser.accept() {
            Ok(Some(hello)) => return Ok((Hello::Tls(server_name(&hello.client_hello())), bytes)),
            Ok(None) => {}
            Err(_) => break,
        }
    }
    Ok((Hello::Unreadable, bytes))
}

pub fn server_name(hello: &rustls::server::ClientHello<'_>) -> Option<String> {
    hello.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase())
}

/// Whether the bytes start a TLS record: its type, version and length, then the first byte of its body.
///
/// Some servers take any version on the first hello, or skip a warning alert before it. Protocols that open
/// with a little-endian length must not match.
pub fn opens_tls(bytes: &[u8]) -> bool {
    // Versions 3.1 to 3.4 are TLS 1.0 to 1.3, and an alert's body has two bytes.
    matches!(
        bytes,
        [CHANGE_CIPHER_SPEC..=APPLICATION_DATA, 3, 1..=4, ..]
            | [HANDSHAKE, 0..=MAX_MAJOR_VERSION, _, _, _, CLIENT_HELLO, ..]
            | [ALERT, 0..=MAX_MAJOR_VERSION, _, 0, 2, ALERT_LEVEL_WARNING, ..]
    )
}
