import os
import socket

from doors import notes, talk

client = socket.socket(socket.AF_UNIX)
client.connect(os.environ.get("SSH_AUTH_SOCK", "/tmp/ssh-lab/agent.sock"))
talk(client, notes())
