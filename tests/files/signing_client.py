"""Sends the sandbox's agent what git never would, and then has git commit while many clients are stalled."""

import base64
import os
import socket
import struct
import subprocess

SIGN_REQUEST = b"\x0d"
ANSWERS = {b"": "closed", b"\x05": "failed", b"\x0e": "signed"}


def strings(*parts: bytes) -> bytes:
    return b"".join(struct.pack(">I", len(part)) + part for part in parts)


def connect(first: bytes) -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(20)
    client.connect(os.environ["SSH_AUTH_SOCK"])
    client.sendall(first)
    return client


def sign(key: str, *fields: bytes) -> bytes:
    with open(key) as file:
        blob = base64.b64decode(file.read().split()[1])
    return strings(SIGN_REQUEST + strings(blob, b"SSHSIG" + strings(*fields)) + bytes(4))


stalled = [connect(b"\0\0\0\x09\x0d") for _ in range(100)]
for name, message in {
    "git": sign("id.pub", b"git", b"", b"sha256", bytes(32)),
    "other key": sign("other.pub", b"git", b"", b"sha256", bytes(32)),
    "short digest": sign("id.pub", b"git", b"", b"sha512", bytes(32)),
    "trailing": sign("id.pub", b"git", b"", b"sha256", bytes(32), b"more"),
    "escape": sign("id.pub", b"\x1b[2J", b"", b"sha256", bytes(32)),
    "cut": strings(SIGN_REQUEST + b"\0\0\0\xff"),
    "empty": strings(b""),
    "huge": b"\xff\xff\xff\xff",
}.items():
    with connect(message) as client:
        print(name, ANSWERS[client.recv(4096)[4:5]], flush=True)
print("oldest", ANSWERS[stalled[0].recv(1)], flush=True)
subprocess.run(["git", "commit", "-q", "--allow-empty", "-m", "second"], check=True)
