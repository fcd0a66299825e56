import socket

from doors import notes, talk

client = socket.socket(socket.AF_UNIX)
client.connect("/home/lab/project/editor.sock")
talk(client, notes())
