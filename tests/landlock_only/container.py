#!/usr/bin/python3 -IS
"""Stands in for aee-shim, and starts it as a default container would: with no way to make namespaces."""
import ctypes, os, signal, struct, sys

REFUSED = @REFUSED@
CLONE, NAMESPACES, EPERM = @CLONE@, 0x7E020000, 1
fail = lambda errno: (6, 0, 0, 0x50000 | errno)
code = [(0x20, 0, 0, 0)]
for number, errno in REFUSED:
    code += [(0x15, 0, 1, number), fail(errno)]
code += [(0x15, 0, 3, CLONE), (0x20, 0, 0, 16), (0x45, 0, 1, NAMESPACES), fail(EPERM), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
libc = ctypes.CDLL(None)
if @IS_PLAYED@:
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0) == 0
for number in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
here = os.path.dirname(__file__)
words = [here + "/real-aee-shim", *sys.argv[1:]]
if os.path.exists(here + "/abi"):
    # The shim's first Landlock call asks for the version.
    inject = "inject=landlock_create_ruleset:when=1:retval=" + open(here + "/abi").read()
    words = ["strace", "-Dqqo/dev/null", "-e", "landlock_create_ruleset", "-e", inject, *words]
os.execvp(words[0], words)
