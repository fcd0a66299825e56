import socket

from doors import STRANGER, notes

client = socket.socket()
client.setblocking(True)
client.sendto(notes(), socket.MSG_FASTOPEN, (STRANGER, 7000))
client.settimeout(4)
client.recv(9)
