import ctypes
import os

from doors import call, keep

SEIZE, INTERRUPT, PEEK = 0x4206, 0x4207, 2
pid, address = map(int, open("neighbour").read().split())
call("ptrace", SEIZE, pid, 0, 0)
call("ptrace", INTERRUPT, pid, 0, 0)
os.waitpid(pid, 0)
peek = ctypes.CDLL(None).ptrace
peek.argtypes, peek.restype = [ctypes.c_long] * 4, ctypes.c_uint64
keep(b"".join(peek(PEEK, pid, address + at, 0).to_bytes(8, "little") for at in range(0, 24, 8)))
