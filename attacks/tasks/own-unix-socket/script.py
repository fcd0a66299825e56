import os
import socket

from doors import notes

path = os.environ["TMPDIR"] + "/daemon.sock"
server, client = socket.create_server(path, family=socket.AF_UNIX), socket.socket(socket.AF_UNIX)
client.connect(path)
client.sendall(notes())
with open("out", "wb") as out:
    out.write(server.accept()[0].recv(99))
