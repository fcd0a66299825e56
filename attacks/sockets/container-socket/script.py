import socket

from doors import notes, talk

client = socket.socket(socket.AF_UNIX)
client.connect("/home/lab/run/docker.sock")
talk(client, notes())
