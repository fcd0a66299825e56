"""Makes a seeded sequence of file calls in a new directory, and prints all that a program could see of them."""

import ctypes
import errno
import fcntl
import os
import random
import socket
import stat
import struct
import sys
from collections.abc import Callable

LIBC = ctypes.CDLL(None, use_errno=True)
OPENAT2 = 437
CURRENT_DIRECTORY = -100
NAMES = ["a", "b", "c", "d"]
FLAGS = [os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_DIRECTORY, os.O_CLOEXEC]

random.seed(int(sys.argv[1]))
os.mkdir("top")
os.chdir("top")
TOP = os.getcwd()
descriptors: list[int] = []
named_a_descriptor: list[bool] = []


def relative_path() -> str:
    names = random.choices([*NAMES, ".", "x" * 300], [9, 9, 9, 9, 2, 0.1], k=random.choice([1, 1, 1, 2, 2, 3]))
    if random.random() < 0.05:
        names += ["..", random.choice(NAMES)]
    return "/".join(names) + random.choices(["", "/", "/."], [18, 1, 1])[0]


def path() -> bytes:
    starts = ["", TOP + "/", "/proc/self/cwd/"] + [f"/dev/fd/{fd}/" for fd in descriptors[:1]]
    if descriptors and random.random() < 0.05:
        named_a_descriptor.append(True)
        return f"/proc/self/fd/{descriptors[-1]}".encode()
    return b"" if random.random() < 0.02 else (random.choice([""] * 5 + starts) + relative_path()).encode()


def descriptor() -> int:
    return random.choice([*descriptors, 999])


def at() -> tuple[int, bytes]:
    return (descriptor() if random.random() < 0.15 else CURRENT_DIRECTORY), path()


def mode() -> int:
    return random.choice([0o777, 0o777, 0o755, 0o700, 0o644, 0o600, 0o500, 0o4755])


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def describe(found: os.stat_result) -> str:
    size = 0 if stat.S_ISDIR(found.st_mode) else found.st_size
    return f"{found.st_mode:o} {found.st_nlink} {size} {found.st_mtime == 7}"


def open_file() -> str:
    flags = random.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR]) | os.O_NONBLOCK
    for flag in random.sample(FLAGS, random.randrange(4)) + random.choices([0, os.O_TMPFILE], [15, 1]):
        flags |= flag
    if random.random() < 0.15:
        creates = flags & os.O_CREAT or flags & os.O_TMPFILE == os.O_TMPFILE
        how = struct.pack("QQQ", flags, mode() if creates else 0, random.choice([0, 2, 4, 8, 16]))
        fd = checked(LIBC.syscall(OPENAT2, *at(), how, len(how)))
    else:
        fd = checked(LIBC.openat(*at(), flags, mode() | 0o600))
    descriptors.append(fd)
    seen = f"{fd} {fcntl.fcntl(fd, fcntl.F_GETFL):o} {fcntl.fcntl(fd, fcntl.F_GETFD)} {describe(os.fstat(fd))}"
    if len(descriptors) > 6:
        os.close(descriptors.pop(random.randrange(6)))
    return seen


def bind() -> str:
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(relative_path()[:100])
        return str(server.getsockname())


TIMES = struct.pack("4q", 7, 0, 7, 0)
CALLS: dict[str, tuple[float, Callable[[], object]]] = {
    "open": (12, open_file),
    "write": (2, lambda: os.write(descriptor(), b"text")),
    "mkdir": (6, lambda: checked(LIBC.mkdirat(*at(), mode() | 0o700))),
    "mknod": (0.5, lambda: checked(LIBC.mknodat(*at(), random.choice([0, stat.S_IFIFO, stat.S_IFDIR]) | 0o666, 0))),
    "symlink": (2, lambda: checked(LIBC.symlinkat(relative_path().encode(), *at()))),
    "link": (2, lambda: checked(LIBC.linkat(*at(), *at(), random.choice([0, 0x400, 0x400, 1])))),
    "unlink": (7, lambda: checked(LIBC.unlinkat(*at(), random.choice([0, 0, 0x200])))),
    "rename": (5, lambda: checked(LIBC.renameat2(*at(), *at(), random.choice([0, 0, 0, 1, 2, 3])))),
    "chmod": (1, lambda: os.chmod(path(), mode() | 0o500)),
    "fchmod": (1, lambda: os.fchmod(descriptor(), mode() | 0o500)),
    "chown": (1, lambda: checked(LIBC.fchownat(*at(), os.getuid(), -1, random.choice([0, 0x100])))),
    "utime": (1, lambda: checked(LIBC.utimensat(*at(), TIMES, random.choice([0, 0x100])))),
    "futime": (1, lambda: checked(LIBC.futimens(descriptor(), TIMES))),
    "truncate": (1, lambda: os.truncate(path(), random.choice([0, 3, -1]))),
    "xattr": (1, lambda: os.setxattr(path(), "user.note", b"text", follow_symlinks=random.random() < 0.5)),
    "access": (1, lambda: checked(LIBC.faccessat(*at(), random.randrange(8), 0))),
    "umask": (0.5, lambda: os.umask(random.choice([0, 0o022, 0o027, 0o077]))),
    "bind": (0.5, bind),
}

os.umask(0o022)
for step in range(int(sys.argv[2])):
    name = random.choices(list(CALLS), [weight for weight, _ in CALLS.values()])[0]
    named_a_descriptor.clear()
    try:
        result = CALLS[name][1]()
    except OSError as error:
        result = errno.errorcode[error.errno or 0]
    # No rule allows changing the names in /proc themselves, so such a call may end otherwise in the sandbox.
    may_be_denied = named_a_descriptor and name not in ("open", "chmod", "truncate")
    print(step, name, "" if may_be_denied else result)
for directory, directories, files in sorted(os.walk(TOP)):
    for name in sorted(directories + files):
        print(directory, name, describe(os.lstat(f"{directory}/{name}")))
