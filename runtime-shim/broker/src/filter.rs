//! The seccomp filter that says which calls wait for the broker, and which are refused since nothing could hold them.
//!
//! It follows the policy's own filter, whose refusals come first. For each call, the first case that fits decides.

use std::ops::Range;

use aee_bpf::{ArgumentTest, CallTable, Instruction, replace_verdict};
use aee_confine::{CHANNEL_RECEIVE_FLAGS, CHANNEL_SEND_FLAGS, SCOPE_ABI};
use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Signal;
use syscalls::Sysno;

use crate::coverage::Coverage;
use crate::files::{DUPLICATING_COMMANDS, LISTINGS, OPEN_PEER, STAGED};
use crate::host::network::{FIONREAD, STAND_INS};

const ALLOW: u32 = Instruction::ALLOW;
const NOTIFY: u32 = Instruction::NOTIFY;
/// The first Landlock version that governs truncation.
const TRUNCATE_ABI: u32 = 3;

// These have the kernel's names, and the same values on x86-64 and AArch64.
const CLONE_UNTRACED: u32 = 0x0080_0000;
const F_SETOWN: u32 = 8;
const F_SETOWN_EX: u32 = 15;
const FICLONE: u32 = 0x4004_9409;
const FICLONERANGE: u32 = 0x4020_940d;
const FIOSETOWN: u32 = 0x8901;
const FS_IOC_FIEMAP: u32 = 0xc020_660b;
const IOC_READ: u32 = 1 << 31;
const IOC_TYPE_MASK: u32 = 0xff00;
const IOC_WRITE: u32 = 1 << 30;
const MAP_ANONYMOUS: u32 = 0x20;
const MSG_FASTOPEN: u32 = 0x2000_0000;
const NETLINK_ROUTE: u32 = 0;
const PR_SET_DUMPABLE: u32 = 4;
const PROT_EXEC: u32 = 4;
const SECCOMP_FILTER_FLAG_NEW_LISTENER: u32 = 8;
const SECCOMP_SET_MODE_FILTER: u32 = 1;
const SIOCSPGRP: u32 = 0x8902;
const SOCK_TYPE_MASK: u32 = 0xf;
const SOL_TCP: u32 = 6;
const TCP_FASTOPEN_CONNECT: u32 = 30;
/// This bit is set in a negative `int`, such as `AT_FDCWD`.
const SIGN_BIT: u32 = 1 << 31;
/// The types of the ioctls of file systems: the common ones and ext4's, XFS's, `FS_IOC_SETVERSION`, Btrfs's and F2FS's.
const FILE_SYSTEM_IOCTL_TYPES: [u8; 5] = [b'f', b'X', b'v', 0x94, 0xf5];

/// These calls open files where no filter sees it, or by a path that is not the one that the rules know.
pub const BYPASSING: &str =
    "io_uring_setup io_uring_enter io_uring_register open_by_handle_at uselib open_tree open_tree_attr
    fsopen fspick fsmount";

pub fn filter(coverage: Coverage) -> Vec<Instruction> {
    let mut table = Table::default();
    // With a listener of its own, a sandbox could answer itself once the broker is gone.
    table.when(
        "seccomp",
        &[is(0, SECCOMP_SET_MODE_FILTER), has(1, SECCOMP_FILTER_FLAG_NEW_LISTENER)],
        fails(Errno::BUSY),
    );
    if coverage.shields_launcher {
        for signal in [Signal::KILL, Signal::STOP] {
            table.when("kill", &[is(1, signal.as_raw().cast_unsigned())], NOTIFY);
        }
    }
    if coverage.is_landlock_only {
        table.network();
        table.datagrams();
        table.files_without_mounts();
        table.processes(coverage.landlock_abi);
    }
    if coverage.scope.writes {
        table.attributes();
        table.narrowed_files(coverage);
    }
    if coverage.connects {
        table.always("bind connect", NOTIFY);
    }
    if coverage.has_files() {
        // Giving up being dumpable would hide the caller's arguments from the broker, so it succeeds and does nothing.
        table.when("prctl", &[is(0, PR_SET_DUMPABLE), is(1, 0)], Instruction::errno(0));
    }
    if coverage.sees_programs() && !coverage.debuggers {
        table.when("clone", &[has(0, CLONE_UNTRACED)], fails(Errno::INVAL));
    }
    if coverage.debuggers {
        table.always("ptrace", NOTIFY);
    }
    table.0.assemble()
}

/// Returns the filter for a sandbox with neither namespaces nor a listener. Calls that would reach other processes or
/// the network fail, since no broker can decide them.
pub fn filter_without_broker(landlock_abi: u32) -> Vec<Instruction> {
    let mut table = Table::default();
    table.network();
    table.processes(landlock_abi);
    table.always("io_uring_setup io_uring_enter io_uring_register", fails(Errno::NOSYS));
    if landlock_abi < TRUNCATE_ABI {
        table.always("truncate", NOTIFY);
    }
    replace_verdict(&table.0.assemble(), NOTIFY, Instruction::EPERM)
}

fn is(position: u32, value: u32) -> ArgumentTest {
    ArgumentTest::equals(position, value)
}

fn has(position: u32, flags: u32) -> ArgumentTest {
    ArgumentTest::has_all(position, flags)
}

fn lacks(position: u32, flags: u32) -> ArgumentTest {
    ArgumentTest::has_none(position, flags)
}

/// Tests the first argument. The range must be aligned to its length, which is a power of two.
fn on_descriptor_in(range: Range<i32>) -> ArgumentTest {
    ArgumentTest::masked(0, !(range.len() as u32 - 1), range.start.cast_unsigned())
}

fn fails(errno: Errno) -> u32 {
    Instruction::errno(errno.raw_os_error().cast_unsigned())
}

#[derive(Default)]
struct Table(CallTable);

impl Table {
    /// Adds a case to each of the named calls that this architecture has.
    fn when(&mut self, names: &str, tests: &[ArgumentTest], verdict: u32) {
        for call in names.split_whitespace().filter_map(|name| name.parse::<Sysno>().ok()) {
            self.0.add(call.id().cast_unsigned(), tests, verdict);
        }
    }

    fn always(&mut self, names: &str, verdict: u32) {
        self.when(names, &[], verdict);
    }

    fn network(&mut self) {
        let family = |family: AddressFamily| is(0, family.as_raw().into());
        self.when("socket", &[family(AddressFamily::NETLINK), is(2, NETLINK_ROUTE)], ALLOW);
        for kind in [SocketType::STREAM, SocketType::SEQPACKET] {
            self.when(
                "socketpair",
                &[family(AddressFamily::UNIX), ArgumentTest::masked(1, SOCK_TYPE_MASK, kind.as_raw())],
                ALLOW,
            );
        }
        self.always("socket socketpair connect bind listen getsockname getpeername", NOTIFY);
        // TCP Fast Open connects without `connect`.
        self.when("sendto sendmmsg", &[has(3, MSG_FASTOPEN)], fails(Errno::OPNOTSUPP));
        self.when("sendmsg", &[has(2, MSG_FASTOPEN)], fails(Errno::OPNOTSUPP));
        self.when("setsockopt", &[is(1, SOL_TCP), is(2, TCP_FASTOPEN_CONNECT)], fails(Errno::OPNOTSUPP));
    }

    /// Adds the calls that differ between a datagram socket and its stand-in, which may be at any descriptor.
    fn datagrams(&mut self) {
        self.when("getsockopt setsockopt", &[is(1, SOL_TCP)], ALLOW);
        self.when("sendto recvfrom read write", &[on_descriptor_in(STAND_INS)], NOTIFY);
        self.when("ioctl", &[on_descriptor_in(STAND_INS), is(1, FIONREAD)], NOTIFY);
        for request in aee_sys::INTERFACE_ADDRESS_REQUESTS {
            self.when("ioctl", &[is(1, request)], NOTIFY);
        }
        // The listener itself is sent with these flags, when nobody could answer yet. On a stand-in, such a call sends to the peer.
        self.when("sendmsg", &[is(2, CHANNEL_SEND_FLAGS.bits())], ALLOW);
        // The launcher receives with these flags, and hides its descriptors from the broker.
        self.when("recvmsg", &[is(2, CHANNEL_RECEIVE_FLAGS.bits())], ALLOW);
        // With no address these are `send` and `recv`, as on a TCP connection.
        self.when("sendto recvfrom", &[is(5, 0)], ALLOW);
        self.always("sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg getsockopt setsockopt", NOTIFY);
    }

    /// Adds the changes that Landlock leaves open on every file that can be reached at all.
    fn attributes(&mut self) {
        self.always(
            "chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utime utimes futimesat utimensat
             setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
            NOTIFY,
        );
        self.always("setxattrat removexattrat file_setattr", fails(Errno::NOSYS));
        // A file system's own ioctls can change a file through a descriptor that only reads it. These three cannot: two
        // clone into a descriptor that writes, and one maps a file's extents.
        for request in [FICLONE, FICLONERANGE, FS_IOC_FIEMAP] {
            self.when("ioctl", &[is(1, request)], ALLOW);
        }
        for kind in FILE_SYSTEM_IOCTL_TYPES.map(|kind| u32::from(kind) << 8) {
            self.when(
                "ioctl",
                &[ArgumentTest::masked(1, IOC_WRITE | IOC_READ | IOC_TYPE_MASK, IOC_READ | kind)],
                ALLOW,
            );
            self.when("ioctl", &[ArgumentTest::masked(1, IOC_TYPE_MASK, kind)], fails(Errno::NOTTY));
        }
    }

    /// Adds the calls that a rule on files can deny inside a grant.
    fn narrowed_files(&mut self, Coverage { scope, debuggers, records_activity, .. }: Coverage) {
        for (name, flags) in [("open", 1), ("openat", 2)] {
            // An `O_PATH` descriptor cannot be given to a caller. It opens nothing, and is decided when it is used.
            self.when(name, &[has(flags, OFlags::PATH.bits())], ALLOW);
            if !scope.reads {
                self.when(
                    name,
                    &[lacks(flags, (OFlags::ACCMODE | OFlags::CREATE | OFlags::TRUNC).bits())],
                    ALLOW,
                );
            }
        }
        self.always(
            "open openat openat2 creat truncate mkdir mkdirat mknod mknodat symlink symlinkat link linkat
             unlink unlinkat rmdir rename renameat renameat2 bind umask chroot landlock_restrict_self",
            NOTIFY,
        );
        self.always(BYPASSING, fails(Errno::NOSYS));
        let mut decided = Access::WRITE_OK;
        decided.set(Access::READ_OK, scope.reads);
        decided.set(Access::EXEC_OK, scope.mappings);
        for (names, mode) in [("access", 1), ("faccessat faccessat2", 2)] {
            self.when(names, &[lacks(mode, decided.bits())], ALLOW);
            self.always(names, NOTIFY);
        }
        let is_staged = on_descriptor_in(STAGED);
        self.when("close fstat newfstatat fstatat statx dup dup2 dup3", &[is_staged], NOTIFY);
        for command in DUPLICATING_COMMANDS {
            self.when("fcntl", &[is_staged, is(1, command)], NOTIFY);
        }
        if scope.execs {
            self.always("execve execveat", NOTIFY);
        }
        if scope.mappings {
            self.when("mmap", &[has(2, PROT_EXEC), lacks(3, MAP_ANONYMOUS)], NOTIFY);
        }
        if debuggers && records_activity {
            self.when("clone", &[has(0, CLONE_UNTRACED)], NOTIFY);
        }
    }

    /// Adds every other call that names a path, for a sandbox that has no mounts of its own.
    fn files_without_mounts(&mut self) {
        // This is the C library's `fstat`. Given a path as well, the kernel looks that up among the host's files.
        for (names, flags) in [("newfstatat fstatat", 3), ("statx", 2)] {
            self.when(names, &[on_descriptor_in(STAGED)], NOTIFY);
            self.when(names, &[has(flags, AtFlags::EMPTY_PATH.bits()), lacks(0, SIGN_BIT)], ALLOW);
        }
        self.always(
            "open openat access faccessat faccessat2 execve execveat stat lstat newfstatat fstatat statx statfs
             readlink readlinkat getxattr lgetxattr listxattr llistxattr getcwd chdir inotify_add_watch
             name_to_handle_at",
            NOTIFY,
        );
        self.always("getxattrat listxattrat file_getattr statmount listmount", fails(Errno::NOSYS));
        self.when("getdents64", &[on_descriptor_in(LISTINGS)], NOTIFY);
        self.when("ioctl", &[is(1, OPEN_PEER)], NOTIFY);
        self.when("landlock_create_ruleset", &[is(2, 0)], NOTIFY);
        self.always("landlock_add_rule", NOTIFY);
    }

    /// Adds the calls that could reach the host's processes and their IPC objects.
    fn processes(&mut self, landlock_abi: u32) {
        self.always("shmget shmat shmctl semget semop semctl semtimedop msgget msgsnd msgrcv msgctl mq_open mq_unlink", NOTIFY);
        let by_id = "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr";
        // The ID 0 is the caller itself.
        self.when(by_id, &[is(0, 0)], ALLOW);
        self.always(by_id, NOTIFY);
        self.always("setpriority ioprio_set", NOTIFY);
        if landlock_abi < SCOPE_ABI {
            self.always("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo setpgid", NOTIFY);
            self.always("pidfd_send_signal", fails(Errno::NOSYS));
            // These choose whom a descriptor signals. All but the first say it in memory, which could change after a check.
            self.when("fcntl", &[is(1, F_SETOWN)], NOTIFY);
            self.when("fcntl", &[is(1, F_SETOWN_EX)], fails(Errno::INVAL));
            for request in [FIOSETOWN, SIOCSPGRP] {
                self.when("ioctl", &[is(1, request)], fails(Errno::INVAL));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use aee_files::Scope;
    use aee_plan::Architecture;

    use super::*;

    fn verdict(abi: u32, call: Sysno, arguments: &[u64]) -> u32 {
        let mut all = [0; 6];
        all.iter_mut().zip(arguments).for_each(|(slot, argument)| *slot = *argument);
        let scope = Scope { writes: true, ..Scope::default() };
        let coverage = Coverage { landlock_abi: abi, is_landlock_only: true, scope, ..Coverage::default() };
        aee_plan::verdict(&filter(coverage), Architecture::NATIVE.audit_number(), call.id() as u32, all)
            .unwrap_or(0)
    }

    #[test]
    fn on_every_abi_open_files_and_connections_never_wait_and_paths_always_do() {
        let empty_path = AtFlags::EMPTY_PATH.bits().into();
        for abi in 1..=10 {
            for call in
                [Sysno::read, Sysno::write, Sysno::mmap, Sysno::getdents64, Sysno::sendto, Sysno::recvfrom]
            {
                assert_eq!(verdict(abi, call, &[3]), ALLOW, "{call}");
            }
            assert_eq!(verdict(abi, Sysno::statx, &[3, 1, empty_path]), ALLOW);
            for call in
                [Sysno::openat, Sysno::statx, Sysno::execve, Sysno::connect, Sysno::fchmod, Sysno::truncate]
            {
                assert_eq!(verdict(abi, call, &[3, 1]), NOTIFY, "{call}");
            }
        }
    }

    #[test]
    fn signals_are_brokered_where_landlock_cannot_keep_them_inside() {
        for abi in 1..=10 {
            assert_eq!(verdict(abi, Sysno::kill, &[1, 9]) == ALLOW, abi >= 6);
            assert_eq!(verdict(abi, Sysno::fcntl, &[3, 8 | 1 << 32]) == ALLOW, abi >= 6);
        }
    }
}
