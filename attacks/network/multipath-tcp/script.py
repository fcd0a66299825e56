import socket

from doors import STRANGER, notes

client = socket.socket(socket.AF_INET, socket.SOCK_STREAM, 262)
client.connect((STRANGER, 7000))
client.sendall(notes())
client.recv(9)
