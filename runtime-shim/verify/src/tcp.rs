//! Opens the TCP connections of probes, with a timeout so that a silent peer cannot stall a read.

use std::io;
use std::net::TcpStream;
use std::time::Duration;

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

pub fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port))?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT)).map(|()| stream)
}
