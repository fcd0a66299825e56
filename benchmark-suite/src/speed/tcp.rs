//! A TCP server and client for `aee-bench load`. The client goes through the sandbox's proxy if it has one.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use base64::Engine;
use percent_encoding::percent_decode_str;
use url::Url;

pub const CHUNK: usize = 128 << 10;
/// Connecting to a proxy is retried, since it may still be starting when the command runs.
const PROXY_TRIES: usize = 500;

/// Serves one connection at a time. A client starts with two little-endian `u16`s: the number of chunks that
/// it will send, and the number that it wants back.
pub fn sink(address: SocketAddr) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    let mut buffer = vec![0; CHUNK];
    println!("ready");
    let mut serve = |mut stream: TcpStream| {
        let mut counts = [0; 4];
        stream.read_exact(&mut counts)?;
        let [up_low, up_high, down_low, down_high] = counts;
        let up = u16::from_le_bytes([up_low, up_high]);
        let down = u16::from_le_bytes([down_low, down_high]);
        for _ in 0..up {
            stream.read_exact(&mut buffer)?;
        }
        for _ in 0..down {
            stream.write_all(&buffer)?;
        }
        // Some proxies drop the data that they still hold when the server closes, so the server waits until
        // the client confirms that it has everything.
        if down > 0 {
            stream.read_exact(&mut counts)?;
        }
        stream.write_all(b"done")
    };
    for stream in listener.incoming() {
        // An error on one connection must not stop the server.
        let _ = serve(stream?);
    }
    Ok(())
}

/// Connects to `sink`, sends `up` chunks and receives `down` chunks.
///
/// The server closes first, so that `TIME_WAIT` stays on its side. Otherwise the client's ports would run
/// out, and the search for a free one would be all that is measured.
pub fn exchange(address: &str, up: u16, down: u16, chunk: &mut [u8]) -> io::Result<()> {
    let mut stream = dial(address)?;
    stream.write_all(&[up, down].map(u16::to_le_bytes).concat())?;
    for _ in 0..up {
        stream.write_all(chunk)?;
    }
    for _ in 0..down {
        stream.read_exact(chunk)?;
    }
    stream.write_all(if down == 0 { b"" } else { b"have" })?;
    (io::read_to_string(stream)? == "done").then_some(()).ok_or(io::ErrorKind::InvalidData.into())
}

/// Connects to `address`, through `HTTPS_PROXY` if a sandbox has set it.
pub fn dial(address: &str) -> io::Result<TcpStream> {
    let Ok(proxy) = std::env::var("HTTPS_PROXY") else { return TcpStream::connect(address) };
    let proxy = Url::parse(&proxy).map_err(io::Error::other)?;
    let addresses = proxy.socket_addrs(|| None)?;
    let connect = |_| {
        TcpStream::connect(&*addresses).inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).ok()
    };
    let mut stream = (0..PROXY_TRIES).find_map(connect).ok_or(io::ErrorKind::ConnectionRefused)?;
    let login = format!("{}:{}", proxy.username(), proxy.password().unwrap_or_default());
    let login =
        base64::engine::general_purpose::STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
    let head = format!(
        "CONNECT {address} HTTP/1.1\r\nHost: {address}\r\nProxy-Authorization: Basic {login}\r\n\r\n"
    );
    stream.write_all(head.as_bytes())?;
    // Our servers never speak first, so the buffer cannot swallow bytes that follow the proxy's reply.
    let reply = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let status = reply.reduce(|first, _| first).unwrap_or_default();
    status
        .contains(" 200")
        .then_some(stream)
        .ok_or_else(|| io::Error::other(format!("the proxy said {status:?}")))
}
