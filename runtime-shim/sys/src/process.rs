//! Forks, executes and ends processes, unshares namespaces, and copies another process's memory.
//!
//! A forked child runs a closure and then exits, even if it panics. It never returns into the caller.

use std::ffi::{CString, OsStr, c_char};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::Pid;

use crate::check;

/// The exit status of a child that panicked. It means that the sandbox could not be set up.
const PANICKED: u8 = 125;
const FIRST_OTHER_DESCRIPTOR: u32 = 3;
/// The flags with which `fork_sibling` calls `clone`.
pub const SIBLING_CLONE_FLAGS: u64 = (libc::CLONE_PARENT | libc::SIGCHLD) as u64;

/// Runs `child` in a copy of this process, as PID 1 of new namespaces of every kind but network, cgroup and
/// time.
///
/// No other thread may be running: the copy would wait for ever on a lock that one held.
pub fn spawn_in_namespaces(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    use libc::{CLONE_NEWIPC, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, CLONE_NEWUTS};
    let namespaces = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS;
    let flags = (namespaces | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: without CLONE_VM or a stack this is a fork, so the two share no memory.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    Ok(run_if_child(pid, child))
}

/// Moves the calling thread, and whatever it forks later, into a new network namespace.
pub fn unshare_network() -> io::Result<()> {
    // SAFETY: unlike the descriptor table, the network is nothing that another thread relies on sharing.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) }).map(drop)
}

/// Gives the calling thread a mount namespace of its own. If `with_user`, it first gets a user namespace,
/// which only a process with one thread can do.
pub fn unshare_mounts(with_user: bool) -> io::Result<()> {
    // SAFETY: the descriptor table stays shared. Other threads keep their own root and current directory.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS | if with_user { libc::CLONE_NEWUSER } else { 0 }) })
        .map(drop)
}

/// Moves the calling thread into a new cgroup namespace, whose roots are the cgroups that it is in.
pub fn unshare_cgroups() -> io::Result<()> {
    // SAFETY: this changes only how cgroup paths are shown.
    check(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) }).map(drop)
}

/// Stops another process's thread by tracing it, unseen by its parent, until the calling thread ends.
pub fn seize_and_stop(thread: Pid) -> io::Result<()> {
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT].into_iter().try_for_each(|request| {
        // SAFETY: neither request reads or writes memory.
        check(unsafe { libc::ptrace(request, thread.as_raw_pid(), 0usize, 0usize) }).map(drop)
    })
}

/// Returns whether two processes have one address space, as they do during a `vfork`.
pub fn share_memory(one: i32, other: i32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: the call takes no pointer, so it touches none of our memory.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) == 0 }
}

/// Runs `child` in a copy of this process, and returns the copy's ID. The copy has only the calling thread,
/// so `child` must need no lock that another thread may hold.
pub fn fork(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: the two share no memory, and the copy never returns into the caller.
    let pid = check(unsafe { libc::fork() })?;
    Ok(run_if_child(pid, child))
}

/// Runs `child` in a copy of this process that has the same parent, so that this one never sees it in `wait`.
///
/// No other thread may be running: the copy would wait for ever on a lock that one held.
pub fn fork_sibling(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: without CLONE_VM or a stack this is a fork, so the two share no memory.
    let pid = check(unsafe {
        libc::syscall(libc::SYS_clone, SIBLING_CLONE_FLAGS, 0usize, 0usize, 0usize, 0usize)
    })?;
    Ok(run_if_child(pid, child))
}

/// Closes every descriptor but `kept` and the standard streams, runs `rest`, and exits. Since this never
/// returns, no owner of a closed descriptor is used or dropped. No other thread may be running.
pub fn finish_with_only<T: AsFd>(kept: T, rest: fn(T) -> u8) -> ! {
    let fd = kept.as_fd().as_raw_fd().cast_unsigned();
    let ranges = [(FIRST_OTHER_DESCRIPTOR, fd.saturating_sub(1)), (fd + 1, u32::MAX)];
    for (first, last) in ranges.into_iter().filter(|(first, last)| first <= last) {
        // SAFETY: `rest` captures nothing, so it can reach no descriptor but the one that is kept.
        if check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) }).is_err() {
            exit(PANICKED);
        }
    }
    exit(catch_unwind(AssertUnwindSafe(|| rest(kept))).unwrap_or(PANICKED))
}

/// Closes the descriptors that this process was started with, but for the standard streams. They are known
/// by not being closed on exec, as each of our own is.
pub fn close_inherited() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| *fd >= FIRST_OTHER_DESCRIPTOR).map(u32::cast_signed) {
        // SAFETY: the call takes no pointer, and changes nothing.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0 {
            // SAFETY: nothing in this process owns a descriptor that stays open on exec.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

/// Gives the allocator's free memory back to the kernel.
pub fn release_free_memory() {
    // SAFETY: this touches only blocks that are free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Has the kernel provide the next part of the heap in one call, which costs far less than a fault for each page.
pub fn prefault_heap() {
    /// The allocator takes a block of this size from the heap, and would map a larger one apart.
    const BLOCK_BYTES: usize = 120 << 10;
    const BLOCKS: usize = 7;
    const PAGE_BYTES: usize = 4096;
    let mut blocks = [(); BLOCKS].map(|()| Vec::<u8>::with_capacity(BLOCK_BYTES));
    // This block lies above the others, and keeps the allocator from giving them back.
    std::hint::black_box(Vec::<u8>::with_capacity(PAGE_BYTES).leak());
    for block in &mut blocks {
        let start = block.as_mut_ptr();
        let skipped = start.align_offset(PAGE_BYTES);
        // SAFETY: the range lies in the block, and the call changes no byte of it.
        unsafe {
            libc::madvise(
                start.wrapping_add(skipped).cast(),
                BLOCK_BYTES - skipped,
                libc::MADV_POPULATE_WRITE,
            )
        };
    }
}

/// Takes the result of a fork. The parent returns the child's ID, and the child runs `child` and exits.
fn run_if_child(pid: i64, child: impl FnOnce() -> u8) -> Pid {
    Pid::from_raw(pid as i32)
        .unwrap_or_else(|| exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(PANICKED)))
}

/// Ends the process without flushing buffers that it shares with its parent.
pub fn exit(status: u8) -> ! {
    // SAFETY: the call takes no pointer and does not return.
    unsafe { libc::_exit(status.into()) }
}

/// Sets close-on-exec on every descriptor but the three standard streams.
pub fn close_others_on_exec() -> io::Result<()> {
    // SAFETY: this only sets a flag, so each descriptor stays valid for its owner.
    check(unsafe {
        libc::syscall(libc::SYS_close_range, FIRST_OTHER_DESCRIPTOR, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
    })
    .map(drop)
}

/// Copies from another process's memory, up to the first page that cannot be read. Returns how many bytes it
/// copied.
pub fn read_memory(thread: u32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: buffer.len() };
    // SAFETY: the kernel writes only into `buffer`, and checks the other process's address.
    let read =
        unsafe { libc::process_vm_readv(thread.cast_signed(), &raw const local, 1, &raw const remote, 1, 0) };
    check(read as i64).map(|length| length as usize)
}

/// Copies into another process's memory, up to the first page that cannot be written. Returns how many bytes
/// it copied.
pub fn write_memory(thread: u32, address: u64, bytes: &[u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`, and checks the other process's address.
    let written = unsafe {
        libc::process_vm_writev(thread.cast_signed(), &raw const local, 1, &raw const remote, 1, 0)
    };
    check(written as i64).map(|length| length as usize)
}

/// A program laid out for `execve`, so that starting it needs no other system call.
pub struct Program {
    path: CString,
    arguments: CStringArray,
    environment: CStringArray,
}

/// A null-terminated array of pointers, with the strings that they point at.
struct CStringArray {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
    fn new(strings: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Self> {
        let owned = strings
            .into_iter()
            .map(|text| CString::new(text.as_ref().as_bytes()))
            .collect::<Result<Vec<_>, _>>()?;
        let pointers = owned.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }
}

impl Program {
    /// `path` must contain a slash, so that `PATH` is not searched. Each entry of `environment` is
    /// `NAME=VALUE`.
    pub fn new(
        path: &OsStr,
        arguments: &[impl AsRef<OsStr>],
        environment: &[impl AsRef<OsStr>],
    ) -> io::Result<Self> {
        Ok(Self {
            path: CString::new(path.as_bytes())?,
            arguments: CStringArray::new(arguments)?,
            environment: CStringArray::new(environment)?,
        })
    }

    /// Executes the program, and returns only on failure. A script with no `#!` line is given to `/bin/sh`,
    /// as a shell would do.
    pub fn exec(&self) -> io::Error {
        // SAFETY: both arrays end in null and point at NUL-terminated strings that `self` owns.
        unsafe {
            libc::execvpe(
                self.path.as_ptr(),
                self.arguments.pointers.as_ptr(),
                self.environment.pointers.as_ptr(),
            )
        };
        io::Error::last_os_error()
    }
}
