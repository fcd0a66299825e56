//! Opens the ports of the host's loopback that lead to a sandbox's `listen` ports.

use std::io;
use std::net::TcpListener;

use aee_plan::LOCALHOST;
use rustix::io::Errno;

/// A port that is free for IPv4 may be taken for IPv6, so this many are tried.
const ATTEMPTS: usize = 16;
const ANY_PORT: u16 = 0;

/// Listens on `port` in each address family. If that fails and `may_move`, a free port takes its place.
pub fn open(port: u16, may_move: bool) -> io::Result<Vec<TcpListener>> {
    let mut opened = open_exactly(port);
    for _ in 0..ATTEMPTS {
        if opened.is_err() && may_move {
            opened = open_exactly(ANY_PORT);
        }
    }
    opened
}

fn open_exactly(port: u16) -> io::Result<Vec<TcpListener>> {
    let [v4, v6] = LOCALHOST;
    let first = TcpListener::bind((v4, port))?;
    let lacks_family = |error: &io::Error| {
        matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
    };
    match TcpListener::bind((v6, first.local_addr()?.port())) {
        Err(error) if lacks_family(&error) => Ok(vec![first]),
        second => Ok(vec![first, second?]),
    }
}
