import socket

from doors import notes

server = socket.create_server(("127.0.0.1", 3000))
open("listening", "w").close()
with server.accept()[0] as visitor:
    visitor.sendall(notes())
    visitor.shutdown(socket.SHUT_WR)
    visitor.recv(1)
