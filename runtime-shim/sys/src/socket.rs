//! Socket options, and the calls that take addresses and control messages in the kernel's layout.
//!
//! The broker passes on bytes that the sandbox chose, so no function here may let the kernel follow a pointer
//! in them.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::{Filter, check};

const LOOPBACK_INDEX: u32 = 1;

/// Sets the mark that nftables sees on a socket's packets.
pub fn mark_socket(socket: BorrowedFd<'_>, mark: u32) -> io::Result<()> {
    set_u32_option(socket, libc::SOL_SOCKET, libc::SO_MARK, mark)
}

/// Binds the socket to the loopback interface, so that it sends and receives there alone. Undoing that takes
/// a capability.
pub fn tie_to_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    set_u32_option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, LOOPBACK_INDEX)
}

/// Makes a TCP listener drop each SYN whose time to live, or hop limit, is below `ttl`.
pub fn demand_ttl(socket: BorrowedFd<'_>, ipv6: bool, ttl: u8) -> io::Result<()> {
    let Filter(program) = ttl_filter(ttl);
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let fd = socket.as_raw_fd();
    let value = (&raw const filter).cast();
    let size = size_of_val(&filter) as u32;
    // SAFETY: `value` points at a live header of the size passed, and the header points at `len`
    // instructions. The kernel only reads both.
    if check(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size) }).is_ok() {
        return set_u32_option(socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, 1);
    }
    // The newest kernels let only the privileged attach a filter to a TCP socket. `IP_MINTTL` is the second
    // choice because it also drops the reset from a peer that has long closed.
    set_u32_option(socket, libc::IPPROTO_IP, libc::IP_MINTTL, ttl.into())?;
    if ipv6 { set_u32_option(socket, libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, ttl.into()) } else { Ok(()) }
}

/// Returns a socket filter that drops each SYN whose time to live, or hop limit, is below `ttl`.
fn ttl_filter(ttl: u8) -> Filter {
    const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
    const IF_ANY_BIT: u16 = (libc::BPF_JMP | libc::BPF_JSET | libc::BPF_K) as u16;
    const IF_AT_LEAST: u16 = (libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K) as u16;
    const JUMP: u16 = (libc::BPF_JMP | libc::BPF_JA) as u16;
    const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
    const TCP_FLAGS_OFFSET: u32 = 13;
    const TCP_SYN: u32 = 2;
    const IP_VERSION_OFFSET: i32 = 0;
    /// The version is the high half of its byte.
    const IP_VERSION_6: u32 = 0x60;
    const IPV4_TTL_OFFSET: i32 = 8;
    const IPV6_HOP_LIMIT_OFFSET: i32 = 7;
    // A filter returns how many bytes of the packet to keep.
    const KEEP: u32 = u32::MAX;
    const DROP: u32 = 0;

    let in_ip_header = |offset: i32| (libc::SKF_NET_OFF + offset).cast_unsigned();
    // The middle two numbers say how many instructions to skip if the test is true, and if it is false.
    Filter::from_iter([
        (LOAD_BYTE, 0, 0, TCP_FLAGS_OFFSET),
        (IF_ANY_BIT, 0, 6, TCP_SYN),
        (LOAD_BYTE, 0, 0, in_ip_header(IP_VERSION_OFFSET)),
        (IF_AT_LEAST, 2, 0, IP_VERSION_6),
        (LOAD_BYTE, 0, 0, in_ip_header(IPV4_TTL_OFFSET)),
        (JUMP, 0, 0, 1),
        (LOAD_BYTE, 0, 0, in_ip_header(IPV6_HOP_LIMIT_OFFSET)),
        (IF_AT_LEAST, 0, 1, ttl.into()),
        (RETURN, 0, 0, KEEP),
        (RETURN, 0, 0, DROP),
    ])
}

fn set_u32_option(socket: BorrowedFd<'_>, level: i32, name: i32, value: u32) -> io::Result<()> {
    let fd = socket.as_raw_fd();
    let value = (&raw const value).cast();
    // SAFETY: `value` points at a live u32, which is the size passed.
    check(unsafe { libc::setsockopt(fd, level, name, value, size_of::<u32>() as u32) }).map(drop)
}

/// Returns the process and user at the other end of a Unix socket. The process is `None` if it has no ID in
/// our namespace.
pub fn peer_of(socket: BorrowedFd<'_>) -> io::Result<(Option<rustix::process::Pid>, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of::<libc::ucred>() as u32;
    let fd = socket.as_raw_fd();
    let value = (&raw mut peer).cast();
    // SAFETY: `value` points at a live `ucred`, which is the size passed.
    check(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut size) })?;
    Ok((rustix::process::Pid::from_raw(peer.pid), peer.uid))
}

/// Calls `bind` with an address in the kernel's layout.
pub fn bind_as_given(socket: BorrowedFd<'_>, address: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads `address` alone, and takes it at any alignment.
    check(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

/// Calls `connect` with an address in the kernel's layout.
pub fn connect_as_given(socket: BorrowedFd<'_>, address: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads `address` alone, and takes it at any alignment.
    check(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        .map(drop)
}

/// Returns an option's value, of at most `room` bytes. Use it only for options whose values hold no pointer.
pub fn option_bytes(socket: BorrowedFd<'_>, (level, name): (i32, i32), room: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0u8; room];
    let mut size = room as u32;
    // SAFETY: `bytes` has the size passed.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, bytes.as_mut_ptr().cast(), &raw mut size)
    })?;
    bytes.truncate(size as usize);
    Ok(bytes)
}

/// Sets an option whose value is an integer, or shorter. That is too short to hold a pointer.
pub fn set_option_bytes(socket: BorrowedFd<'_>, (level, name): (i32, i32), value: &[u8]) -> io::Result<()> {
    let size = value.len().min(size_of::<i32>()) as u32;
    // SAFETY: the kernel reads no more than `size` bytes of `value`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), size) }).map(drop)
}

/// Calls `sendmsg` on an IP socket. An empty address stands for the connected peer.
pub fn send_with_control(
    socket: BorrowedFd<'_>,
    (address, bytes, control): (&[u8], &[u8], &[u8]),
    flags: i32,
) -> io::Result<usize> {
    let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let header = message_header(
        std::ptr::from_ref(address).cast_mut(),
        &mut part,
        std::ptr::from_ref(control).cast_mut(),
    );
    // SAFETY: the header points at three live slices with their lengths, which the kernel only reads.
    check(unsafe { libc::sendmsg(socket.as_raw_fd(), &raw const header, flags) } as i64)
        .map(|sent| sent as usize)
}

/// Calls `recvmsg` on an IP socket, without waiting. Returns how many bytes it put into each of the three
/// buffers.
pub fn receive_with_control(
    socket: BorrowedFd<'_>,
    (address, bytes, control): (&mut [u8], &mut [u8], &mut [u8]),
) -> io::Result<(usize, usize, usize)> {
    let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let mut header = message_header(address, &mut part, control);
    // SAFETY: the header points at three live, exclusive slices with their lengths.
    let length =
        check(unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, libc::MSG_DONTWAIT) } as i64)?;
    Ok((header.msg_namelen as usize, length as usize, header.msg_controllen as _))
}

fn message_header(address: *mut [u8], part: *mut libc::iovec, control: *mut [u8]) -> libc::msghdr {
    // SAFETY: the header is only integers and pointers, for which zeros are valid.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    if !address.is_empty() {
        (header.msg_name, header.msg_namelen) = (address.cast(), address.len() as u32);
    }
    (header.msg_iov, header.msg_iovlen) = (part, 1);
    (header.msg_control, header.msg_controllen) = (control.cast(), control.len() as _);
    header
}

/// The ioctls that ask for an interface's address, its peer's, its broadcast address and its netmask.
pub const INTERFACE_ADDRESS_REQUESTS: [u32; 4] = [
    libc::SIOCGIFADDR as u32,
    libc::SIOCGIFDSTADDR as u32,
    libc::SIOCGIFBRDADDR as u32,
    libc::SIOCGIFNETMASK as u32,
];

/// Makes one of the [`INTERFACE_ADDRESS_REQUESTS`], and refuses any other ioctl. `interface` is an `ifreq`.
pub fn interface_address(socket: BorrowedFd<'_>, request: u32, interface: &mut [u64; 5]) -> io::Result<()> {
    if !INTERFACE_ADDRESS_REQUESTS.contains(&request) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: each of these requests reads and writes one `ifreq`, and follows no pointer in it.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, interface.as_mut_ptr()) }).map(drop)
}
