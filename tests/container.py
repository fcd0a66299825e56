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
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0) == 0
for number in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
os.execv(os.path.join(os.path.dirname(__file__), "real-aee-shim"), ["aee-shim", *sys.argv[1:]])
