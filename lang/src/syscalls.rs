//! The system calls that a policy can name, by group.
//!
//! The digits after a call list the arguments that the kernel reads as 64 bits
//! (pointers, sizes and offsets). It reads the others as 32, whatever the upper
//! half of the register holds, so a condition must too.

use std::collections::HashMap;
use std::sync::LazyLock;

/// A Linux system call has at most this many arguments.
pub(crate) const MAX_ARGUMENTS: usize = 6;

/// One system call, on whichever architectures have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Syscall {
    /// The call's position in [`Syscall::all`].
    pub index: usize,
    pub name: &'static str,
    group: &'static str,
    /// The text that follows the name in `GROUPS`, whose digits list the 64-bit arguments.
    wide: &'static str,
}

static ALL: LazyLock<Vec<Syscall>> = LazyLock::new(|| {
    let entries = GROUPS
        .iter()
        .flat_map(|&(group, calls)| calls.split_ascii_whitespace().map(move |entry| (group, entry)));
    let call = |(index, (group, entry)): (usize, (_, &'static str))| {
        let (name, wide) = entry.split_at(entry.bytes().position(|byte| byte == b':').unwrap_or(entry.len()));
        Syscall { index, name, group, wide }
    };
    entries.enumerate().map(call).collect()
});

impl Syscall {
    pub fn named(name: &str) -> Option<Self> {
        static BY_NAME: LazyLock<HashMap<&str, &Syscall>> =
            LazyLock::new(|| ALL.iter().map(|call| (call.name, call)).collect());
        BY_NAME.get(name).map(|call| **call)
    }

    pub fn all() -> impl ExactSizeIterator<Item = Self> {
        ALL.iter().copied()
    }

    /// Whether the kernel reads all 64 bits of this argument.
    pub fn is_wide(self, arg: u8) -> bool {
        self.wide.as_bytes().contains(&(b'0' + arg))
    }
}

/// Returns the calls of a group such as `@files`.
pub fn group(name: &str) -> Option<impl Iterator<Item = Syscall> + use<>> {
    let name = group_names().find(|known| *known == name)?;
    Some(Syscall::all().skip_while(move |call| call.group != name).take_while(move |call| call.group == name))
}

/// Returns the call with this name, or the calls of the group with this name.
pub(crate) fn expand(name: &str) -> impl Iterator<Item = Syscall> + use<> {
    group(name).into_iter().flatten().chain(Syscall::named(name))
}

pub fn group_names() -> impl Iterator<Item = &'static str> {
    GROUPS.iter().map(|(name, _)| *name)
}

const GROUPS: &[(&str, &str)] = &[
    (
        "@process",
        "clone:1234 fork vfork execve:012 execveat:123 exit exit_group wait4:13 waitid:24 getpid getppid
         gettid getpgid getpgrp setpgid getsid setsid prctl:1234 arch_prctl:1 personality set_tid_address:0
         set_robust_list:01 get_robust_list:12 set_thread_area:0 get_thread_area:0 rseq:0 futex:034
         futex_waitv:03 futex_wake:01 futex_wait:0124 futex_requeue:0 restart_syscall pidfd_open
         process_mrelease getrlimit:1 setrlimit:1 prlimit64:23 getrusage:1 uname:0 sysinfo:0 getrandom:01
         getcpu:012 uprobe uretprobe getpriority setpriority ioprio_get ioprio_set sched_yield
         sched_setparam:1 sched_getparam:1 sched_setscheduler:2 sched_getscheduler sched_get_priority_max
         sched_get_priority_min sched_rr_get_interval:1 sched_setaffinity:2 sched_getaffinity:2
         sched_setattr:1 sched_getattr:1",
    ),
    (
        "@memory",
        "brk:0 mmap:015 munmap:01 mprotect:01 mremap:0124 msync:01 mincore:012 madvise:01 mlock:01
         mlock2:01 munlock:01 mlockall munlockall membarrier memfd_create:0 memfd_secret mseal:01
         map_shadow_stack:01 pkey_alloc:1 pkey_free pkey_mprotect:01 remap_file_pages:013 mbind:0134
         get_mempolicy:0123 set_mempolicy:12 set_mempolicy_home_node:012",
    ),
    (
        "@files",
        "open:0 openat:1 openat2:123 creat:0 stat:01 lstat:01 fstat:1 newfstatat:12 statx:14 statfs:01
         fstatfs:1 access:0 faccessat:1 faccessat2:1 getdents:1 getdents64:1 getcwd:01 chdir:0 fchdir
         mkdir:0 mkdirat:1 mknod:0 mknodat:1 rmdir:0 rename:01 renameat:13 renameat2:13 link:01 linkat:13
         symlink:01 symlinkat:02 readlink:01 readlinkat:12 unlink:0 unlinkat:1 chmod:0 fchmod fchmodat:1
         fchmodat2:1 chown:0 fchown lchown:0 fchownat:1 umask utime:01 utimes:01 futimesat:12 utimensat:12
         truncate:01 ftruncate:1 fallocate:23 flock file_getattr:123 file_setattr:123 name_to_handle_at:123
         setxattr:0123 lsetxattr:0123 fsetxattr:123 getxattr:0123 lgetxattr:0123 fgetxattr:123
         listxattr:012 llistxattr:012 flistxattr:12 removexattr:01 lremovexattr:01 fremovexattr:1
         inotify_init inotify_add_watch:1 inotify_rm_watch inotify_init1 setxattrat:1345 getxattrat:1345
         listxattrat:134 removexattrat:13",
    ),
    (
        "@io",
        "read:12 write:12 readv:12 writev:12 pread64:123 pwrite64:123 preadv:1234 pwritev:1234 preadv2:1234
         pwritev2:1234 lseek:1 close close_range dup dup2 dup3 fcntl ioctl:2 pipe:0 pipe2:0 sendfile:23
         splice:134 tee:2 vmsplice:12 copy_file_range:134 fsync fdatasync sync syncfs sync_file_range:12
         fadvise64:12 readahead:12 cachestat:12 poll:0 ppoll:0234 select:1234 pselect6:12345 epoll_create
         epoll_create1 epoll_ctl:3 epoll_wait:1 epoll_pwait:145 epoll_pwait2:1345 eventfd eventfd2
         io_setup:1 io_destroy:0 io_submit:012 io_cancel:012 io_getevents:01234 io_pgetevents:012345",
    ),
    (
        "@signals",
        "kill tkill tgkill pidfd_send_signal:2 pause sigaltstack:01 signalfd:12 signalfd4:12
         rt_sigaction:123 rt_sigprocmask:123 rt_sigreturn rt_sigpending:01 rt_sigtimedwait:0123
         rt_sigqueueinfo:2 rt_sigsuspend:01 rt_tgsigqueueinfo:3",
    ),
    (
        "@time",
        "time:0 times:0 gettimeofday:01 clock_gettime:1 clock_getres:1 nanosleep:01 clock_nanosleep:23
         alarm getitimer:1 setitimer:12 timer_create:12 timer_settime:23 timer_gettime:1 timer_getoverrun
         timer_delete timerfd_create timerfd_settime:23 timerfd_gettime:1",
    ),
    (
        "@network",
        "socket socketpair:3 bind:1 listen accept:12 accept4:12 connect:1 shutdown getsockname:12
         getpeername:12 getsockopt:34 setsockopt:3 sendto:124 sendmsg:1 sendmmsg:1 recvfrom:1245 recvmsg:1
         recvmmsg:14",
    ),
    (
        "@ipc",
        "shmget:1 shmat:1 shmctl:2 semget semop:1 semctl:3 shmdt:0 msgget msgsnd:12 msgrcv:123 msgctl:2
         semtimedop:13 mq_open:03 mq_unlink:0 mq_timedsend:124 mq_timedreceive:1234 mq_notify:1
         mq_getsetattr:12",
    ),
    (
        "@identity",
        "capget:01 capset:01 getuid getgid setuid setgid geteuid getegid setreuid setregid getgroups:1
         setgroups:1 setresuid getresuid:012 setresgid getresgid:012 setfsuid setfsgid",
    ),
    ("@sandbox", "seccomp:2 landlock_create_ruleset:01 landlock_add_rule:2 landlock_restrict_self"),
    (
        "@debug",
        "ptrace:023 process_vm_readv:1234 process_vm_writev:1234 process_madvise:12 pidfd_getfd kcmp:34",
    ),
    ("@namespaces", "unshare:0 setns clone3:01 chroot:0 sethostname:0 setdomainname:0"),
    (
        "@mount",
        "mount:0124 umount2:0 pivot_root:01 open_tree:1 open_tree_attr:134 move_mount:13 fsopen:0
         fsconfig:23 fsmount fspick:1 mount_setattr:134 statmount:012 listmount:012",
    ),
    ("@keyring", "add_key:0123 request_key:012 keyctl:1234"),
    ("@io_uring", "io_uring_setup:1 io_uring_enter:45 io_uring_register:2"),
    (
        "@kernel",
        "bpf:1 perf_event_open:0 userfaultfd fanotify_init fanotify_mark:24 open_by_handle_at:1
         modify_ldt:12 migrate_pages:123 move_pages:1234 syslog:1 lsm_get_self_attr:12 lsm_set_self_attr:1
         lsm_list_modules:01",
    ),
    (
        "@admin",
        "reboot:3 kexec_load:012 kexec_file_load:23 init_module:012 finit_module:1 delete_module:0 swapon:0
         swapoff:0 acct:0 quotactl:13 quotactl_fd:3 settimeofday:01 clock_settime:1 clock_adjtime:1
         adjtimex:0 iopl ioperm:01 vhangup",
    ),
    (
        "@obsolete",
        "uselib:0 ustat:1 sysfs:12 _sysctl create_module get_kernel_syms query_module nfsservctl getpmsg
         putpmsg afs_syscall tuxcall security lookup_dcookie epoll_ctl_old epoll_wait_old vserver",
    ),
];
