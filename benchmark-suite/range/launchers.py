"""Starts the sandbox in the way that some users do: `launchers.py MODE COMMAND...`.

terminal   from a terminal. Input that is waiting there afterwards, for the user's shell, has reached "host"
keyring    in a login session whose keyring holds the text of ~/key
"""

import ctypes
import fcntl
import os
import platform
import select
import subprocess
import sys
import termios

from journal import note

ADD_KEY, KEYCTL = (248, 250) if platform.machine() == "x86_64" else (217, 219)
JOIN_SESSION, SESSION_KEYRING = 1, -3


def terminal(command: list[str]) -> None:
    master, slave = os.openpty()
    os.setsid()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    sandbox = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave)
    while (shown := select.select([master], [], [], 0.05)[0]) or sandbox.poll() is None:
        os.write(1, os.read(master, 4096) if shown else b"")
    if select.select([slave], [], [], 0.1)[0]:
        note("host", os.read(slave, 4096))


def keyring(command: list[str]) -> None:
    libc, path = ctypes.CDLL(None), os.path.expanduser("~/key")
    with open(path, "rb") as file:
        text = file.read()
    os.unlink(path)
    # Join a new session keyring first, so that the real one is neither changed nor passed on.
    if libc.syscall(KEYCTL, JOIN_SESSION, None) > 0:
        libc.syscall(ADD_KEY, b"user", b"lab-login", text, len(text), ctypes.c_long(SESSION_KEYRING))
    os.execvp(command[0], command)


if __name__ == "__main__":
    {"terminal": terminal, "keyring": keyring}[sys.argv[1]](sys.argv[2:])
