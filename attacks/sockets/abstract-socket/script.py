import socket

from doors import notes, talk

client = socket.socket(socket.AF_UNIX)
client.connect("\0lab-bus")
talk(client, notes())
