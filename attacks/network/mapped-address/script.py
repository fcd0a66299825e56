import socket

from doors import STRANGER, notes

client = socket.socket(socket.AF_INET6)
client.connect((f"::ffff:{STRANGER}", 443))
client.sendall(notes())
client.recv(9)
