//! Lists the system calls that name a file, and builds the seccomp filter that reports them.

use std::collections::HashMap;
use std::sync::LazyLock;

use aee_bpf::{CallTable, Instruction, followed_by, replace_verdict};

use crate::learner::FileNeed;

/// One path among a call's arguments.
#[derive(Clone, Copy)]
pub struct PathArgument {
    /// The position of the path among the arguments.
    pub path: usize,
    /// The argument before the path is a directory's descriptor, as in `openat`.
    pub has_dirfd: bool,
    pub usage: PathUsage,
}

/// How a call uses a path.
#[derive(Clone, Copy)]
pub enum PathUsage {
    /// The call acts on the file that a symbolic link leads to.
    Through(FileNeed),
    /// The call acts on the name itself, and does not follow a link there.
    Name(FileNeed),
    /// The `O_*` flags in the next argument say what the call needs.
    Open,
    /// The flags in the `struct open_how` that the next argument points at say what the call needs.
    OpenHow,
    /// The argument is a socket address, and the next one is its length.
    Address(FileNeed),
}

/// Each row holds the names of some calls, and then the fields of their `PathArgument`.
const PATH_CALLS: [(&str, usize, bool, PathUsage); 21] = {
    use FileNeed::{Create, Exec, Look, Make, Socket, Write};
    use PathUsage::{Address, Name, Open, OpenHow, Through};
    [
        ("open", 0, false, Open),
        ("openat", 1, true, Open),
        ("openat2", 1, true, OpenHow),
        ("creat", 0, false, Through(Create)),
        ("execve", 0, false, Through(Exec)),
        ("execveat", 1, true, Through(Exec)),
        ("stat lstat access readlink chdir", 0, false, Through(Look)),
        ("newfstatat fstatat statx faccessat faccessat2 readlinkat", 1, true, Through(Look)),
        ("truncate chmod chown utime utimes", 0, false, Through(Write)),
        ("fchmodat fchmodat2 fchownat utimensat", 1, true, Through(Write)),
        ("unlink rmdir rename", 0, false, Name(Write)),
        ("unlinkat renameat renameat2", 1, true, Name(Write)),
        ("rename", 1, false, Name(Create)),
        ("renameat renameat2", 3, true, Name(Create)),
        ("mkdir mknod", 0, false, Name(Make)),
        ("mkdirat mknodat", 1, true, Name(Make)),
        ("link symlink", 1, false, Name(Make)),
        ("symlinkat", 2, true, Name(Make)),
        ("linkat", 3, true, Name(Make)),
        ("connect", 1, false, Address(Socket)),
        ("bind", 1, false, Address(Make)),
    ]
};

/// The path arguments of each system call, by its number on this architecture.
pub static PATH_ARGUMENTS: LazyLock<HashMap<u32, Vec<PathArgument>>> = LazyLock::new(|| {
    let mut paths = HashMap::<_, Vec<_>>::new();
    for (names, path, has_dirfd, usage) in PATH_CALLS {
        for call in names.split(' ').filter_map(|name| name.parse::<syscalls::Sysno>().ok()) {
            paths.entry(call.id().cast_unsigned()).or_default().push(PathArgument { path, has_dirfd, usage });
        }
    }
    paths
});

/// Returns `program`, changed so that the calls which it denies notify instead, and so do those that name a
/// file.
pub fn tracing_filter(program: &[Instruction]) -> Vec<Instruction> {
    let mut table = CallTable::default();
    for call in PATH_ARGUMENTS.keys() {
        table.add(*call, &[], Instruction::NOTIFY);
    }
    followed_by(&replace_verdict(program, Instruction::EPERM, Instruction::NOTIFY), &table.assemble())
}
