//! The system calls that rustix has no safe form of. All of aee's unsafe code is here.
//!
//! Each unsafe block makes one call, and says why that is sound. This file has the calls for mounts,
//! Landlock, seccomp filters and eBPF.

mod erase;
#[cfg(feature = "nvml")]
mod gpu;
mod ipc;
mod lease;
mod metadata;
mod notify;
mod probe;
mod process;
mod signal;
mod socket;
mod trace;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

pub use erase::{ErasingAllocator, erase_environment};
#[cfg(feature = "nvml")]
pub use gpu::cap_gpu_memory;
pub use ipc::{IpcKind, open_message_queue, unlink_message_queue};
pub use lease::demand_no_writer;
pub use metadata::{stat_bytes, statfs_bytes, statx_bytes};
pub use notify::{Answer, Call, Notifications};
pub use probe::{HARMLESS_CALLS, HarmlessCall, check_exec};
pub use process::{
    Program, SIBLING_CLONE_FLAGS, close_inherited, close_others_on_exec, exit, finish_with_only, fork,
    fork_sibling, prefault_heap, read_memory, release_free_memory, seize_and_stop, share_memory,
    spawn_in_namespaces, unshare_cgroups, unshare_mounts, unshare_network, write_memory,
};
pub use signal::{
    Received, Signals, ThreadInterrupter, block_all_signals, is_pending, reap_children_unseen,
    restore_signals, stop_ignoring_signals, without_signals, yield_to,
};
pub use socket::{
    INTERFACE_ADDRESS_REQUESTS, bind_as_given, connect_as_given, demand_ttl, interface_address, mark_socket,
    option_bytes, peer_of, receive_with_control, send_with_control, set_option_bytes, tie_to_loopback,
};
pub use trace::{InterruptedCall, Registers, Resume, SYSCALL_STOP, Tracee, can_trace_children};

/// Turns a negative result into the error that `errno` holds.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    let result = result.into();
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Adds `MOUNT_ATTR_*` flags to a mount, and to those under it if `recursive`. Also makes its propagation
/// private, so that no later mount of the host's appears under it without the flags.
pub fn restrict_mount(mount: BorrowedFd<'_>, attributes: u32, recursive: bool) -> io::Result<()> {
    let attr = libc::mount_attr {
        attr_set: attributes.into(),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let fd = mount.as_raw_fd();
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path ends in NUL, and `attr` has the kernel's layout and the
    // size passed. Both outlive the call, which only reads them.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const attr, size_of_val(&attr))
    })
    .map(drop)
}

/// Returns the kernel's Landlock ABI version.
pub fn landlock_abi() -> io::Result<u32> {
    const LANDLOCK_CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel requires a null pointer, and touches no memory.
    check(unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            std::ptr::null::<u8>(),
            0usize,
            LANDLOCK_CREATE_RULESET_VERSION,
        )
    })
    .map(|abi| abi as u32)
}

/// Makes a Landlock ruleset from attributes in the kernel's layout.
pub fn create_landlock_ruleset(attributes: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads `attributes` alone, which hold no pointer.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, attributes.as_ptr(), attributes.len(), 0)
    })?;
    // SAFETY: the call has just returned this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Adds a rule on `file`, and on all beneath it, to a Landlock ruleset.
pub fn add_landlock_rule(ruleset: BorrowedFd<'_>, file: BorrowedFd<'_>, rights: u64) -> io::Result<()> {
    const LANDLOCK_RULE_PATH_BENEATH: u32 = 1;
    let rule = [&rights.to_ne_bytes()[..], &file.as_raw_fd().to_ne_bytes()].concat();
    // SAFETY: `rule` has the packed layout that the kernel reads for this kind.
    check(unsafe {
        libc::syscall(
            libc::SYS_landlock_add_rule,
            ruleset.as_raw_fd(),
            LANDLOCK_RULE_PATH_BENEATH,
            rule.as_ptr(),
            0,
        )
    })
    .map(drop)
}

/// Adds a Landlock ruleset that another process made to the calling thread's domain.
pub fn enter_landlock_domain(ruleset: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the call takes no pointer, so it touches none of our memory.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}

/// Installs a seccomp filter on the calling thread. Allocates nothing afterwards, so
/// the caller's next system call is its own.
pub fn install_filter(program: &Filter) -> io::Result<()> {
    install(program, 0).map(drop)
}

fn install(program: &Filter, flags: libc::c_ulong) -> io::Result<i64> {
    let len = u16::try_from(program.0.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let header = libc::sock_fprog { len, filter: program.0.as_ptr().cast_mut() };
    // SAFETY: `header` points at `len` instructions that outlive the call, which only reads them.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const header)
    })
}

/// A classic BPF program in the kernel's layout. It is collected from `(code, jt, jf, k)` tuples.
pub struct Filter(Vec<libc::sock_filter>);

impl FromIterator<(u16, u8, u8, u32)> for Filter {
    fn from_iter<I: IntoIterator<Item = (u16, u8, u8, u32)>>(instructions: I) -> Self {
        Self(
            instructions.into_iter().map(|(code, jt, jf, k)| libc::sock_filter { code, jt, jf, k }).collect(),
        )
    }
}

/// Returns whether the kernel takes seccomp filters. One that does gets as far as reading the program, and
/// fails with `EFAULT` on a null pointer.
pub fn has_seccomp_filters() -> bool {
    // SAFETY: the kernel checks the null pointer, and installs nothing.
    let result = check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, std::ptr::null::<u8>())
    });
    result.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

/// Attaches an eBPF program to a cgroup's `hook` for as long as the cgroup lasts, beside those of the cgroups
/// above.
pub fn attach_to_cgroup(program: BorrowedFd<'_>, cgroup: BorrowedFd<'_>, hook: u32) -> io::Result<()> {
    const BPF_PROG_ATTACH: u32 = 8;
    const BPF_F_ALLOW_MULTI: u32 = 2;
    let attr =
        [cgroup.as_raw_fd().cast_unsigned(), program.as_raw_fd().cast_unsigned(), hook, BPF_F_ALLOW_MULTI];
    // SAFETY: `attr` is the first four fields of this command, has the size passed, and is only read.
    check(unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, &raw const attr, size_of_val(&attr)) })
        .map(drop)
}
