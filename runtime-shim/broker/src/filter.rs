//! Which calls wait for the broker, and which are refused since nothing here could hold them.
//!
//! It follows the policy's own filter, whose refusals come first.

use std::collections::BTreeMap;
use std::ops::Range;

use aee_confine::{CHANNEL_SEND_FLAGS, SCOPE_ABI};
use aee_files::Scope;
use aee_plan::{Architecture, Instruction};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;
use syscalls::Sysno;

use crate::files::{DUPLICATING_COMMANDS, LISTINGS, OPEN_PEER, STAGED};
use crate::host::network::{FIONREAD, STAND_INS};

const ALLOW: u32 = Instruction::ALLOW;
const NOTIFY: u32 = Instruction::NOTIFY;
/// The first Landlock version that governs truncation.
const TRUNCATE_ABI: u32 = 3;
/// Where the numbers of the x32 calls begin.
const X32: u32 = 0x4000_0000;

/// These open files where no filter sees it, or by a path that is not the one that the rules know.
pub const BYPASSING: &str = "io_uring_setup io_uring_enter io_uring_register open_by_handle_at uselib
    open_tree open_tree_attr fsopen fspick fsmount";

/// Which calls wait for the broker.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    pub landlock_abi: u32,
    /// Then `scope` has the writes, since the broker makes each within the root that it shows.
    pub is_landlock_only: bool,
    pub scope: Scope,
    /// In namespaces, on a kernel whose Landlock does not govern connecting to a socket by its path.
    pub connects: bool,
    /// The policy allows `ptrace`, so the broker's own tracer must make way.
    pub debuggers: bool,
}

impl Coverage {
    /// Whether the broker opens files or looks into its callers at all.
    pub fn has_files(&self) -> bool {
        self.scope.writes || self.connects
    }
}

/// On the lower half of an argument: its position, a mask, and what those bits must be.
type Test = (u32, u32, u32);

const fn is(position: u32, value: u32) -> Test {
    (position, u32::MAX, value)
}

/// For a range that is aligned to its length, which is a power of two.
fn on_descriptor_in(range: Range<i32>) -> Test {
    (0, !(range.len() as u32 - 1), range.start.cast_unsigned())
}

fn fails(errno: Errno) -> u32 {
    Instruction::EPERM & !0xffff | errno.raw_os_error().cast_unsigned()
}

/// For each call, its cases in order. One that none fits is allowed.
#[derive(Default)]
struct Table(BTreeMap<u32, Vec<Instruction>>);

impl Table {
    fn when(&mut self, names: &str, tests: &[Test], verdict: u32) {
        let mut case = vec![Instruction(Instruction::RETURN, 0, 0, verdict)];
        for &(position, mask, value) in tests.iter().rev() {
            let load = Instruction(Instruction::LOAD, 0, 0, 16 + 8 * position);
            let and = (mask != u32::MAX).then_some(Instruction(Instruction::AND, 0, 0, mask));
            let test = Instruction(Instruction::JUMP_EQUAL, 0, case.len() as u8, value);
            case.splice(..0, [load].into_iter().chain(and).chain([test]));
        }
        for call in names.split_whitespace().filter_map(|name| name.parse::<Sysno>().ok()) {
            self.0.entry(call.id().cast_unsigned()).or_default().extend(&case);
        }
    }

    fn always(&mut self, names: &str, verdict: u32) {
        self.when(names, &[], verdict);
    }

    fn network(&mut self) {
        let (unix, netlink, stream, packets) = (1, 16, 1, 5);
        self.when("socket", &[is(0, netlink), is(2, 0)], ALLOW);
        self.when("socketpair", &[is(0, unix), (1, 0xf, stream)], ALLOW);
        self.when("socketpair", &[is(0, unix), (1, 0xf, packets)], ALLOW);
        self.always("socket socketpair connect bind listen getsockname getpeername", NOTIFY);
        // TCP Fast Open connects without `connect`.
        let fast_open = 0x2000_0000;
        self.when("sendto sendmmsg", &[(3, fast_open, fast_open)], fails(Errno::OPNOTSUPP));
        self.when("sendmsg", &[(2, fast_open, fast_open)], fails(Errno::OPNOTSUPP));
        let (tcp, fast_open_connect) = (6, 30);
        self.when("setsockopt", &[is(1, tcp), is(2, fast_open_connect)], fails(Errno::OPNOTSUPP));
    }

    /// The calls that differ between a datagram socket and its stand-in, which may be at any descriptor.
    fn datagrams(&mut self) {
        let tcp = 6;
        self.when("getsockopt setsockopt", &[is(1, tcp)], ALLOW);
        self.when("sendto recvfrom read write", &[on_descriptor_in(STAND_INS)], NOTIFY);
        self.when("ioctl", &[on_descriptor_in(STAND_INS), is(1, FIONREAD)], NOTIFY);
        for request in aee_sys::INTERFACE_ADDRESS_REQUESTS {
            self.when("ioctl", &[is(1, request)], NOTIFY);
        }
        // Nobody could answer that call yet. On a stand-in, it sends to the peer.
        self.when("sendmsg", &[is(2, CHANNEL_SEND_FLAGS.bits())], ALLOW);
        // With no address these are `send` and `recv`, as on a TCP connection.
        self.when("sendto recvfrom", &[is(5, 0)], ALLOW);
        self.always("sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg getsockopt setsockopt", NOTIFY);
    }

    /// What Landlock leaves open on every file that can be reached at all.
    fn attributes(&mut self) {
        self.always(
            "chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utime utimes futimesat utimensat
             setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
            NOTIFY,
        );
        self.always("setxattrat removexattrat file_setattr", fails(Errno::NOSYS));
        // A file system's own requests change a file through a descriptor that only reads it. These three
        // clone into one that writes, and map a file's extents.
        for request in [0x4004_9409, 0x4020_940d, 0xc020_660b] {
            self.when("ioctl", &[is(1, request)], ALLOW);
        }
        let (writes, reads) = (1 << 30, 1 << 31);
        for kind in [b'f', b'X', b'v', 0x94, 0xf5].map(|kind| u32::from(kind) << 8) {
            self.when("ioctl", &[(1, writes | reads | 0xff00, reads | kind)], ALLOW);
            self.when("ioctl", &[(1, 0xff00, kind)], fails(Errno::NOTTY));
        }
    }

    /// The calls that a rule on files can deny inside a grant.
    fn narrowed_files(&mut self, Coverage { scope, debuggers, .. }: Coverage) {
        let set = |position, flag: OFlags| (position, flag.bits(), flag.bits());
        for (name, flags) in [("open", 1), ("openat", 2)] {
            // Such a descriptor cannot be given to a caller. It opens nothing, and is judged when it is used.
            self.when(name, &[set(flags, OFlags::PATH)], ALLOW);
            if !scope.reads {
                self.when(
                    name,
                    &[(flags, (OFlags::ACCMODE | OFlags::CREATE | OFlags::TRUNC).bits(), 0)],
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
        let (read, write, exec) = (4, 2, 1);
        let asked = write | if scope.reads { read } else { 0 } | if scope.mappings { exec } else { 0 };
        for (names, mode) in [("access", 1), ("faccessat faccessat2", 2)] {
            self.when(names, &[(mode, asked, 0)], ALLOW);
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
            let (executable, anonymous) = (4, 0x20);
            self.when("mmap", &[(2, executable, executable), (3, anonymous, 0)], NOTIFY);
        }
        if !debuggers {
            let untraced = 0x0080_0000;
            self.when("clone", &[(0, untraced, untraced)], fails(Errno::INVAL));
        }
    }

    /// Every other call that names a path, where there are no mounts.
    fn files_without_mounts(&mut self) {
        // The C library's `fstat`. With a path as well, the kernel looks that up among the host's files.
        let empty_path = AtFlags::EMPTY_PATH.bits();
        for (names, flags) in [("newfstatat fstatat", 3), ("statx", 2)] {
            self.when(names, &[on_descriptor_in(STAGED)], NOTIFY);
            self.when(names, &[(flags, empty_path, empty_path), (0, 1 << 31, 0)], ALLOW);
        }
        self.always(
            "open openat access faccessat faccessat2 execve execveat stat lstat newfstatat fstatat statx statfs readlink
             readlinkat getxattr lgetxattr listxattr llistxattr getcwd chdir inotify_add_watch name_to_handle_at",
            NOTIFY,
        );
        self.always("getxattrat listxattrat file_getattr statmount listmount", fails(Errno::NOSYS));
        self.when("getdents64", &[on_descriptor_in(LISTINGS)], NOTIFY);
        self.when("ioctl", &[is(1, OPEN_PEER)], NOTIFY);
        self.when("landlock_create_ruleset", &[is(2, 0)], NOTIFY);
        self.always("landlock_add_rule", NOTIFY);
    }

    fn processes(&mut self, landlock_abi: u32) {
        self.always("shmget shmat shmctl semget semop semctl semtimedop msgget msgsnd msgrcv msgctl mq_open mq_unlink", NOTIFY);
        let by_id = "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr";
        self.when(by_id, &[is(0, 0)], ALLOW);
        self.always(by_id, NOTIFY);
        self.always("setpriority ioprio_set", NOTIFY);
        if landlock_abi < SCOPE_ABI {
            self.always("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo setpgid", NOTIFY);
            self.always("pidfd_send_signal", fails(Errno::NOSYS));
            // Whom a descriptor signals: F_SETOWN, then F_SETOWN_EX, FIOSETOWN and SIOCSPGRP, which say it in memory.
            self.when("fcntl", &[is(1, 8)], NOTIFY);
            self.when("fcntl", &[is(1, 15)], fails(Errno::INVAL));
            [0x8901, 0x8902]
                .into_iter()
                .for_each(|request| self.when("ioctl", &[is(1, request)], fails(Errno::INVAL)));
        }
    }
}

/// For a sandbox with neither namespaces nor a listener. What the broker would decide about others fails.
pub fn filter_without_broker(landlock_abi: u32) -> Vec<Instruction> {
    let mut table = Table::default();
    table.network();
    table.processes(landlock_abi);
    table.always("io_uring_setup io_uring_enter io_uring_register", fails(Errno::NOSYS));
    if landlock_abi < TRUNCATE_ABI {
        table.always("truncate", NOTIFY);
    }
    let refuse = |step| match step {
        Instruction(Instruction::RETURN, _, _, NOTIFY) => {
            Instruction(Instruction::RETURN, 0, 0, Instruction::EPERM)
        }
        step => step,
    };
    table.assemble().into_iter().map(refuse).collect()
}

pub fn filter(coverage: Coverage) -> Vec<Instruction> {
    let mut table = Table::default();
    // With a listener of its own, a sandbox could answer itself once the broker is gone.
    let (set_filter, listener) = (1, 8);
    table.when("seccomp", &[is(0, set_filter), (1, listener, listener)], fails(Errno::BUSY));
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
        let set_dumpable = 4;
        table.when("prctl", &[is(0, set_dumpable), is(1, 0)], Instruction::EPERM & !0xffff);
    }
    if coverage.debuggers {
        table.always("ptrace", NOTIFY);
    }
    table.assemble()
}

impl Table {
    fn assemble(self) -> Vec<Instruction> {
        let returns = |verdict| Instruction(Instruction::RETURN, 0, 0, verdict);
        // Neighbours that are treated alike share a range.
        let mut ranges = vec![(0, vec![returns(ALLOW)])];
        for (number, mut cases) in self.0 {
            let is_open = matches!(cases[..], [.., Instruction(Instruction::JUMP_EQUAL, ..), _]);
            cases.extend(is_open.then(|| returns(ALLOW)));
            ranges.pop_if(|(start, _)| *start == number);
            ranges.extend([(number, cases), (number + 1, vec![returns(ALLOW)])]);
            ranges.dedup_by(|later, earlier| later.1 == earlier.1);
        }
        ranges.push((X32, vec![returns(Instruction::ENOSYS)]));
        let native = Instruction(Instruction::JUMP_EQUAL, 1, 0, Architecture::NATIVE.audit_number());
        let load = |offset| Instruction(Instruction::LOAD, 0, 0, offset);
        [vec![load(4), native, returns(Instruction::KILL), load(0)], search(&ranges)].concat()
    }
}

/// Finds the last range that starts at or before the call's number.
fn search(ranges: &[(u32, Vec<Instruction>)]) -> Vec<Instruction> {
    match ranges.split_at(ranges.len() / 2) {
        (low @ [_, ..], high @ [(middle, _), ..]) => {
            let (low, test) =
                (search(low), |yes, no| Instruction(Instruction::JUMP_GREATER_OR_EQUAL, yes, no, *middle));
            let far = |_| vec![test(0, 1), Instruction(Instruction::JUMP, 0, 0, low.len() as u32)];
            let choice = u8::try_from(low.len()).map_or_else(far, |near| vec![test(near, 0)]);
            [choice, low, search(high)].concat()
        }
        (_, only) => only.iter().flat_map(|(_, cases)| cases).copied().collect(),
    }
}

/// One program that leaves to `second` what `first` allows. A thread can have only one listener.
pub fn followed_by(first: &[Instruction], second: &[Instruction]) -> Vec<Instruction> {
    let onward = |(position, step): (usize, &Instruction)| match *step {
        Instruction(Instruction::RETURN, _, _, ALLOW) => {
            Instruction(Instruction::JUMP, 0, 0, (first.len() - position - 1) as u32)
        }
        step => step,
    };
    first.iter().enumerate().map(onward).chain(second.iter().copied()).collect()
}

/// `program`, but what it refuses waits for the broker, which names the call and then refuses it.
pub fn notifying(program: &[Instruction]) -> Vec<Instruction> {
    let rewrite = |step: &Instruction| match *step {
        Instruction(Instruction::RETURN, _, _, Instruction::EPERM) => {
            Instruction(Instruction::RETURN, 0, 0, NOTIFY)
        }
        step => step,
    };
    program.iter().map(rewrite).collect()
}

#[cfg(test)]
mod tests {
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
