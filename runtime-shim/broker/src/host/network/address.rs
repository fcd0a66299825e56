//! Parses and encodes socket addresses as they lie in a caller's memory, and maps the sandbox's to the
//! host's.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use aee_confine::OWN_ADDRESSES;
use rustix::io::Errno;
use rustix::net::{AddressFamily, getsockname};

use crate::caller::Caller;
use crate::{DONE, Reply};

/// The size of `sockaddr_storage`.
pub const MAX_ADDRESS_BYTES: usize = 128;
/// Autobind gives a socket a name of five hexadecimal digits.
const AUTOBIND_MASK: u64 = 0xf_ffff;

/// A socket address of any family that the sandbox may use.
#[derive(Clone, PartialEq)]
pub enum Address {
    /// An IPv4 address is always kept as such, and never mapped into IPv6.
    Ip(SocketAddr),
    Path(PathBuf),
    /// An abstract Unix name with its leading NUL. It is empty for an unnamed socket.
    Abstract(Vec<u8>),
    Unspecified,
}

impl Address {
    pub fn read(caller: &Caller<'_>, at: u64, length: u64) -> Result<Self, Errno> {
        let length =
            Some(length as u32 as usize).filter(|length| *length <= MAX_ADDRESS_BYTES).ok_or(Errno::INVAL)?;
        Self::parse(&caller.read(at, length)?)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Errno> {
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        let ip =
            |ip: IpAddr, port| Ok(Self::Ip(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(port))));
        match (AddressFamily::from_raw(u16::from_ne_bytes(*family)), rest) {
            (AddressFamily::UNSPEC, _) => Ok(Self::Unspecified),
            (AddressFamily::UNIX, [] | [0, ..]) => Ok(Self::Abstract(rest.to_vec())),
            (AddressFamily::UNIX, _) => {
                Ok(Self::Path(OsStr::from_bytes(rest.split(|byte| *byte == 0).next().unwrap_or(rest)).into()))
            }
            (AddressFamily::INET, &[high, low, a, b, c, d, ..]) => ip([a, b, c, d].into(), [high, low]),
            (AddressFamily::INET6, [high, low, _, _, _, _, rest @ ..]) => {
                ip((*rest.first_chunk::<16>().ok_or(Errno::INVAL)?).into(), [*high, *low])
            }
            (AddressFamily::INET | AddressFamily::INET6, _) => Err(Errno::INVAL),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }

    /// Reads the address argument of `connect` or `bind`.
    pub fn from_call(caller: &Caller<'_>) -> Result<Self, Errno> {
        Self::read(caller, caller.arg(1), caller.arg(2))
    }

    pub fn ip(&self, ipv6: bool) -> Result<SocketAddr, Errno> {
        match self {
            Self::Ip(address) if ipv6 || address.is_ipv4() => Ok(*address),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }

    /// Returns the IP address to connect or send to. An unspecified address means this machine.
    pub fn target(&self, ipv6: bool) -> Result<SocketAddr, Errno> {
        self.ip(ipv6)
            .map(|to| if to.ip().is_unspecified() { (loopback(to.is_ipv6()), to.port()).into() } else { to })
    }

    /// Returns the abstract name to bind the socket with this inode to. An empty one asks for autobind.
    pub fn as_abstract_name(&self, inode: u64) -> Result<Self, Errno> {
        match self {
            Self::Abstract(name) if name.is_empty() => {
                Ok(Self::Abstract(format!("\0{:05x}", inode & AUTOBIND_MASK).into()))
            }
            Self::Abstract(_) => Ok(self.clone()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Answers `getsockname` or `getpeername`.
    pub fn write_to_caller(&self, caller: &Caller<'_>, ipv6: bool) -> Reply {
        caller.write_sized(caller.arg(1), caller.arg(2), &self.bytes(ipv6)).and(DONE)
    }

    pub fn bytes(&self, ipv6: bool) -> Vec<u8> {
        let (family, rest) = match self {
            Self::Ip(address) => match in_family(*address, ipv6) {
                SocketAddr::V4(v4) => {
                    (AddressFamily::INET, [&v4.port().to_be_bytes()[..], &v4.ip().octets(), &[0; 8]].concat())
                }
                SocketAddr::V6(v6) => (
                    AddressFamily::INET6,
                    [&v6.port().to_be_bytes()[..], &[0; 4], &v6.ip().octets(), &[0; 4]].concat(),
                ),
            },
            Self::Path(path) => (AddressFamily::UNIX, [path.as_os_str().as_bytes(), &[0]].concat()),
            Self::Abstract(name) => (AddressFamily::UNIX, name.clone()),
            Self::Unspecified => (AddressFamily::UNSPEC, Vec::new()),
        };
        [&family.as_raw().to_ne_bytes()[..], &rest].concat()
    }
}

/// Returns the address in the form that a socket of this family takes.
pub fn in_family(address: SocketAddr, ipv6: bool) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if ipv6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        other => other,
    }
}

pub fn loopback(ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
}

pub fn any(ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// Returns the host's address that stands for one of the sandbox's own.
pub fn on_the_host(address: IpAddr) -> IpAddr {
    if address.is_loopback() || address.is_unspecified() { address } else { loopback(address.is_ipv6()) }
}

/// Returns whether the sandbox would have this address in a network namespace of its own.
pub fn is_inside(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified() || OWN_ADDRESSES.contains(&address)
}

/// A port that the sandbox has bound. The host knows nothing of it.
#[derive(Clone, Copy, PartialEq)]
pub struct Binding {
    pub address: SocketAddr,
    pub v6_only: bool,
}

impl Binding {
    /// Returns whether a socket that is bound here receives what is sent to `target`.
    pub fn takes(self, target: SocketAddr) -> bool {
        let own = self.address.ip();
        let family = own.is_ipv6() == target.is_ipv6() || (own.is_ipv6() && !self.v6_only);
        self.address.port() == target.port() && (own == target.ip() || (own.is_unspecified() && family))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.takes(other.address) || other.takes(self.address)
    }
}

/// Chooses a port for a `bind` to port 0, where the kernel does not.
#[derive(Default)]
pub struct PortAllocator(u16);

impl PortAllocator {
    /// The range lies below the kernel's usual one, so that no port in it is also the real port of a
    /// connection.
    const FIRST: u16 = 20_000;
    const COUNT: u16 = 12_000;

    pub fn bind(
        &mut self,
        mut wanted: Binding,
        is_taken: impl Fn(Binding) -> bool,
    ) -> Result<Binding, Errno> {
        if !is_inside(wanted.address.ip()) {
            return Err(Errno::ADDRNOTAVAIL);
        }
        if wanted.address.port() != 0 {
            return if is_taken(wanted) { Err(Errno::ADDRINUSE) } else { Ok(wanted) };
        }
        let mut next = |_| {
            self.0 = (self.0 + 1) % Self::COUNT;
            wanted.address.set_port(Self::FIRST + self.0);
            (!is_taken(wanted)).then_some(wanted)
        };
        (0..Self::COUNT).find_map(&mut next).ok_or(Errno::ADDRINUSE)
    }
}

/// Returns the port that a socket is really bound to, or 0.
pub fn port_of(socket: impl AsFd) -> Result<u16, Errno> {
    Ok(SocketAddr::try_from(getsockname(socket)?)?.port())
}
