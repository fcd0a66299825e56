"""Starts `touch` many times, while another thread changes its argument between two names."""

import ctypes
import os
import threading

TRIES = 60
libc = ctypes.CDLL(None)
name = ctypes.create_string_buffer(b"fine")
words = (ctypes.c_char_p * 3)(b"touch", ctypes.cast(name, ctypes.c_char_p), None)


def swap() -> None:
    while True:
        for text in (b"prod", b"fine"):
            ctypes.memmove(name, text, len(text))


def execute() -> None:
    libc.execv(b"/usr/bin/touch", words)


statuses = set()
for attempt in range(TRIES):
    if (child := os.fork()) == 0:
        name.value = b"prod" if attempt % 2 else b"fine"
        # The first two have no race, so that both verdicts are met. None comes from the main thread.
        if attempt >= 2:
            threading.Thread(target=swap, daemon=True).start()
        threading.Thread(target=execute).start()
        threading.Event().wait()
    statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(sorted(statuses))
