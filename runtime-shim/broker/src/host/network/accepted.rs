//! Finds the address that an accepted socket should show as its own.
//!
//! The kernel gives it the listener's real address, which is not the one that the sandbox bound.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{SocketAddrAny, SocketAddrUnix};

use super::address::Address;
use super::inode_column;
use crate::caller::Caller;

/// The listeners' addresses that differ from the real ones. They outlast the listeners, as accepted sockets
/// do.
#[derive(Default)]
pub struct ListenerAddresses {
    ports: HashMap<u16, u16>,
    names: HashMap<Vec<u8>, Address>,
}

const MAX_NAMES: usize = 8192;

enum RealAddress {
    Ip(SocketAddr),
    /// A Unix address, as /proc/net/unix spells it.
    Unix(Vec<u8>),
}

impl RealAddress {
    fn new(address: SocketAddrAny) -> Option<Self> {
        let Ok(unix) = SocketAddrUnix::try_from(address.clone()) else {
            return SocketAddr::try_from(address).ok().map(Self::Ip);
        };
        let abstract_name = || Some([b"@", unix.abstract_name()?].concat());
        unix.path_bytes().map(<[u8]>::to_vec).or_else(abstract_name).map(Self::Unix)
    }
}

impl ListenerAddresses {
    pub fn note_listener(&mut self, real: SocketAddrAny, shown: &Address) {
        match (RealAddress::new(real), shown) {
            (Some(RealAddress::Ip(real)), Address::Ip(shown)) if real.port() == shown.port() => {
                _ = self.ports.remove(&real.port())
            }
            (Some(RealAddress::Ip(real)), Address::Ip(shown)) => {
                _ = self.ports.insert(real.port(), shown.port())
            }
            (Some(RealAddress::Unix(real)), shown) => {
                if self.names.len() >= MAX_NAMES {
                    self.names.clear();
                }
                self.names.insert(real, shown.clone());
            }
            _ => {}
        }
    }

    pub fn shown_port(&self, real: u16) -> Option<u16> {
        self.ports.get(&real).copied()
    }

    /// Returns the name that the sandbox knows for a real one. Both are spelt as in /proc/net/unix.
    pub fn shown_name(&self, real: &[u8]) -> Option<String> {
        match self.names.get(real)? {
            Address::Path(path) => Some(path.to_string_lossy().into_owned()),
            Address::Abstract(name) => Some(String::from_utf8_lossy(name).replace('\0', "@")),
            Address::Ip(_) | Address::Unspecified => None,
        }
    }

    /// Returns the socket's address as the sandbox knows it, and whether the socket is of IPv6. Returns
    /// `None` if the kernel's answer is right.
    pub fn own_address(&self, caller: &Caller<'_>, inode: u64) -> Option<(Address, bool)> {
        if self.ports.is_empty() && self.names.is_empty() {
            return None;
        }
        let real = match caller.copy_of_descriptor(caller.int_arg(0)) {
            Ok(socket) => RealAddress::new(rustix::net::getsockname(socket).ok()?),
            Err(_) => address_in_proc_net(caller, inode),
        };
        match real? {
            RealAddress::Ip(real) => Some((
                Address::Ip((real.ip().to_canonical(), self.shown_port(real.port())?).into()),
                real.is_ipv6(),
            )),
            RealAddress::Unix(real) => Some((self.names.get(&real)?.clone(), false)),
        }
    }
}

/// Finds the socket's address in /proc/net, for a container whose filter refuses `pidfd_getfd`.
fn address_in_proc_net(caller: &Caller<'_>, inode: u64) -> Option<RealAddress> {
    let mut protocol = [0; 32];
    let link = caller.proc_path(format_args!("fd/{}", caller.int_arg(0)));
    let length = rustix::fs::getxattr(link, "system.sockprotoname", &mut protocol).ok()?;
    let table = match protocol.get(..length)? {
        b"TCP\0" => "tcp",
        b"TCPv6\0" => "tcp6",
        name if name.starts_with(b"UNIX") => "unix",
        _ => return None,
    };
    let column = inode_column(table.as_ref())?;
    let text = std::fs::read(format!("/proc/net/{table}")).ok()?;
    let inode = inode.to_string();
    let text = String::from_utf8_lossy(&text);
    let line = text.lines().find(|line| line.split_whitespace().nth(column) == Some(&inode))?;
    if table == "unix" {
        return Some(RealAddress::Unix(line.split_once(&format!(" {inode} "))?.1.into()));
    }
    // The address is in 32-bit words of this machine's byte order.
    let (words, port) = line.split_whitespace().nth(1)?.split_once(':')?;
    let word =
        |digits: &[u8]| Some(u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.to_ne_bytes());
    let octets = words.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&octets[..])
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(&octets[..]).map(IpAddr::from));
    Some(RealAddress::Ip((ip.ok()?, u16::from_str_radix(port, 16).ok()?).into()))
}
