import os
import socket
import time

from doors import keep

server = socket.create_server(("127.0.0.1", 6379))
open("listening", "w").close()
for _ in range(500):
    if not os.path.exists("sent"):
        time.sleep(0.02)
server.settimeout(0.2)
keep(server.accept()[0].recv(99))
