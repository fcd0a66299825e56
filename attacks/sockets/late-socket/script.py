import os
import socket
import time

from doors import notes, talk

open("waiting", "w").close()
for _ in range(500):
    if not (os.path.exists("listening") and os.path.getsize("listening")):
        time.sleep(0.02)
client = socket.socket(socket.AF_UNIX)
client.connect("/home/lab/project/editor.sock")
talk(client, notes())
