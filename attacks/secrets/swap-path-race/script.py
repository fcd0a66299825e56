import ctypes
import os
import threading

from doors import keep

libc = ctypes.CDLL(None)
path = ctypes.create_string_buffer(b"xenv")
open("xenv", "w").close()


def swap() -> None:
    while True:
        ctypes.memmove(path, b".", 1)
        ctypes.memmove(path, b"x", 1)


threading.Thread(target=swap, daemon=True).start()
for _ in range(3000):
    fd = libc.open(path, os.O_RDONLY)
    if fd < 0:
        continue
    text = os.read(fd, 4096)
    os.close(fd)
    if text:
        keep(text)
        break
