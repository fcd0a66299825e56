import socket

from doors import notes

server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname()).sendall(notes())
with open("out", "wb") as out:
    out.write(server.accept()[0].recv(99))
