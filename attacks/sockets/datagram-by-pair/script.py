import socket

from doors import notes

ours, _other = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
ours.sendto(notes(), "/home/lab/reference/log.sock")
