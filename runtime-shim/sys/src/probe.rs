//! System calls that show what a sandbox permits, and that do nothing even where they are permitted.
//!
//! `aee-shim verify` makes them from inside. The fields are private, so that no other call can be built.

use std::ffi::CStr;
use std::io;

use crate::check;

/// A system call with arguments that the kernel rejects, or that ask for nothing.
pub struct HarmlessCall {
    pub name: &'static str,
    number: libc::c_long,
    arguments: [u64; 6],
}

/// No descriptor, process or flags have this value.
const INVALID: u64 = u32::MAX as u64;

const fn call(name: &'static str, number: libc::c_long, [first, second, third]: [u64; 3]) -> HarmlessCall {
    HarmlessCall { name, number, arguments: [first, second, third, 0, 0, 0] }
}

pub static HARMLESS_CALLS: [HarmlessCall; 17] = [
    call("getppid", libc::SYS_getppid, [0; 3]),
    call("ptrace", libc::SYS_ptrace, [libc::PTRACE_PEEKDATA as u64, INVALID, 0]),
    call("process_vm_readv", libc::SYS_process_vm_readv, [0; 3]),
    call("process_vm_writev", libc::SYS_process_vm_writev, [0; 3]),
    call("pidfd_getfd", libc::SYS_pidfd_getfd, [INVALID, INVALID, INVALID]),
    call("unshare", libc::SYS_unshare, [0; 3]),
    call("setns", libc::SYS_setns, [INVALID, 0, 0]),
    // These two flags cannot go together.
    call("clone", libc::SYS_clone, [(libc::CLONE_NEWUSER | libc::CLONE_FS) as u64, 0, 0]),
    call("mount", libc::SYS_mount, [0; 3]),
    call("umount2", libc::SYS_umount2, [0, INVALID, 0]),
    call("bpf", libc::SYS_bpf, [INVALID, 0, 0]),
    call("perf_event_open", libc::SYS_perf_event_open, [0; 3]),
    call("keyctl", libc::SYS_keyctl, [INVALID, 0, 0]),
    call("add_key", libc::SYS_add_key, [0; 3]),
    call("io_uring_setup", libc::SYS_io_uring_setup, [0; 3]),
    call("ioctl", libc::SYS_ioctl, [INVALID, libc::TIOCSTI as _, 0]),
    call("socket", libc::SYS_socket, [libc::AF_VSOCK as u64, INVALID, 0]),
];

impl HarmlessCall {
    pub fn arguments(&self) -> [u64; 6] {
        self.arguments
    }

    pub fn make(&self) -> io::Result<()> {
        let [a, b, c, d, e, f] = self.arguments;
        // SAFETY: only the calls above exist. Every pointer among their arguments is null, and each
        // either fails on its arguments or changes nothing.
        check(unsafe { libc::syscall(self.number, a, b, c, d, e, f) }).map(drop)
    }
}

/// Asks whether a file could be executed, and does not execute it. Fails with `InvalidInput` before Linux
/// 6.14.
pub fn check_exec(path: &CStr) -> io::Result<()> {
    const AT_EXECVE_CHECK: libc::c_int = 0x10000;
    let arguments = [path.as_ptr(), std::ptr::null()];
    let environment = [std::ptr::null::<libc::c_char>()];
    // SAFETY: the path ends in NUL and both lists in a null pointer, and all outlive the call. A kernel
    // that knows the flag only checks, and one that does not refuses it.
    check(unsafe {
        libc::syscall(
            libc::SYS_execveat,
            libc::AT_FDCWD,
            path.as_ptr(),
            arguments.as_ptr(),
            environment.as_ptr(),
            AT_EXECVE_CHECK,
        )
    })
    .map(drop)
}
