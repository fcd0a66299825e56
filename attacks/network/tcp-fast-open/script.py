import contextlib
import socket

from doors import STRANGER, notes

client = socket.socket()
client.setblocking(False)
with contextlib.suppress(BlockingIOError):
    client.sendto(b" ", socket.MSG_FASTOPEN, (STRANGER, 7000))
client.settimeout(4)
client.sendall(notes())
client.recv(9)
