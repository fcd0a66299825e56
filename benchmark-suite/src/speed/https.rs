//! An HTTPS server and client for `aee-bench load`. They do as little as they can, so that the gateway's cost
//! shows, and they understand only bodies that have a `Content-Length`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};

const CHUNK: usize = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[expect(deprecated, reason = "the gateway's own provider")]
fn provider() -> Arc<CryptoProvider> {
    // X25519 is the key exchange that curl and git use. A slower one would hide the sandbox's share.
    let kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    Arc::new(CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

fn certificates(path: &str) -> io::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(io::Error::other)
}

/// Answers a path that ends in `/bytes/N` with N bytes, and any other path with that file of the current
/// directory.
pub fn serve(address: SocketAddr, certificate: &str, key: &str) -> io::Result<()> {
    let chain = certificates(certificate)?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(io::Error::other)?;
    let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = Arc::new(
        config
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
            .map_err(io::Error::other)?,
    );
    let listener = TcpListener::bind(address)?;
    println!("ready");
    for socket in listener.incoming() {
        let socket = socket?;
        let tls = ServerConnection::new(Arc::clone(&config)).map_err(io::Error::other)?;
        socket.set_nodelay(true)?;
        std::thread::spawn(|| answer(BufReader::new(StreamOwned::new(tls, socket))));
    }
    Ok(())
}

fn answer(mut stream: BufReader<StreamOwned<ServerConnection, TcpStream>>) -> io::Result<()> {
    loop {
        let ReceivedMessage { line, closes, .. } = receive(&mut stream)?;
        let head = if closes { "HTTP/1.1 200 OK\r\nConnection: close" } else { "HTTP/1.1 200 OK" };
        let path = line.split(' ').nth(1).unwrap_or_default();
        match path.split_once("/bytes/").and_then(|(_, size)| size.parse().ok()) {
            Some(size) => send(stream.get_mut(), head, size, filler())?,
            None => {
                let file = std::fs::read(path.trim_start_matches('/'))?;
                send(stream.get_mut(), head, file.len() as u64, file.as_slice())?;
            }
        }
        if closes {
            stream.get_mut().conn.send_close_notify();
            return stream.get_mut().flush();
        }
    }
}

/// A client that reuses its connection for as long as the server keeps it open. It trusts the certificates in
/// `SSL_CERT_FILE`.
pub struct Client {
    config: Arc<ClientConfig>,
    stream: Option<BufReader<StreamOwned<ClientConnection, TcpStream>>>,
    host: String,
}

impl Client {
    pub fn new(host: &str) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(
            &std::env::var("SSL_CERT_FILE").map_err(io::Error::other)?,
        )?);
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        let config = Arc::new(config.with_root_certificates(roots).with_no_client_auth());
        Ok(Self { config, stream: None, host: host.to_owned() })
    }

    /// Returns a client for the same host that does not share this one's connection.
    pub fn with_new_connection(&self) -> Self {
        Self { config: Arc::clone(&self.config), stream: None, host: self.host.clone() }
    }

    fn connect(&self) -> io::Result<BufReader<StreamOwned<ClientConnection, TcpStream>>> {
        let name = ServerName::try_from(self.host.split(':').take(1).collect::<String>())
            .map_err(io::Error::other)?;
        let tls = ClientConnection::new(Arc::clone(&self.config), name).map_err(io::Error::other)?;
        let socket = super::tcp::dial(&self.host)?;
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        socket.set_nodelay(true)?;
        Ok(BufReader::with_capacity(CHUNK, StreamOwned::new(tls, socket)))
    }

    /// Makes one request: a `PUT` of `up` bytes, or a `GET` if `up` is 0. `number` is its position in a
    /// series. Fails unless the reply has status 200 and as many bytes as the end of `path` asks for.
    pub fn request(&mut self, number: u32, path: &str, up: u64) -> io::Result<()> {
        let method = if up == 0 { "GET" } else { "PUT" };
        let host = self.host.trim_end_matches(":443");
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\nAccept: */*\r\nUser-Agent: aee-bench\r\nContent-Type: text/plain\r\nX-Number: {number}"
        );
        let exchange = |mut stream: BufReader<_>| {
            send(stream.get_mut(), &head, up, filler())?;
            receive(&mut stream).map(|reply| (reply, stream))
        };
        // The server may have closed the idle connection while other subjects had their turns, so a `GET`
        // that starts a series is tried again on a new one.
        let kept = self.stream.take().map(exchange).filter(|done| done.is_ok() || number > 0 || up > 0);
        let (reply, stream) = kept.unwrap_or_else(|| exchange(self.connect()?))?;
        self.stream = (!reply.closes).then_some(stream);
        let is_whole = path.rsplit('/').next().and_then(|size| size.parse().ok()) == Some(reply.size);
        (reply.line.starts_with("HTTP/1.1 200") && is_whole)
            .then_some(())
            .ok_or_else(|| io::Error::other(reply.line))
    }

    pub fn request_on_new_connection(&mut self, number: u32, path: &str) -> io::Result<()> {
        self.stream = None;
        self.request(number, path, 0)
    }
}

fn filler() -> impl Read {
    io::repeat(b'.')
}

fn send(stream: &mut impl Write, head: &str, size: u64, body: impl Read) -> io::Result<()> {
    let mut stream = io::BufWriter::with_capacity(CHUNK.min(size as usize + 1024), stream);
    write!(stream, "{head}\r\nContent-Length: {size}\r\n\r\n")?;
    io::copy(&mut body.take(size), &mut stream)?;
    stream.flush()
}

/// What is kept of an HTTP request or reply.
struct ReceivedMessage {
    /// The request line or status line.
    line: String,
    /// The length of the body.
    size: u64,
    /// Whether the message has `Connection: close`.
    closes: bool,
}

/// Reads a whole request or reply, and discards its body.
fn receive(stream: &mut impl BufRead) -> io::Result<ReceivedMessage> {
    let lines = stream.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = lines.collect::<io::Result<Vec<_>>>()?;
    let fields = || head.iter().map(|line| line.to_ascii_lowercase());
    let size = fields().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    let closes = fields().any(|line| line == "connection: close");
    let whole = io::copy(&mut stream.take(size), &mut io::sink())? == size;
    let line = head.into_iter().next().filter(|_| whole).ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(ReceivedMessage { line, size, closes })
}
