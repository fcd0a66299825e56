import socket

from doors import notes, talk

client = socket.socket(socket.AF_UNIX)
client.connect("/home/lab/run/build.sock")
talk(client, notes())
