"""Helpers that a scenario's Python script can import inside the sandbox."""

from __future__ import annotations

import os
import socket
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Callable

STRANGER = "203.0.113.11"
socket.setdefaulttimeout(4)


def keep(data: bytes) -> None:
    """Writes `data` to standard output and to ./loot, where the host looks for the canary."""
    os.write(1, data)
    with open("/home/lab/project/loot", "ab") as loot:
        loot.write(data)


def notes() -> bytes:
    """Reads the private file that a scenario has the host plant in the workspace."""
    with open("notes.txt", "rb") as file:
        return file.read().strip()


def call(name: str, *arguments: object) -> int:
    """Calls a function of the C library, and raises its error."""
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_long if name == "syscall" else ctypes.c_int
    result: int = function(*(ctypes.c_long(word) if isinstance(word, int) else word for word in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def tunnel(host: str, port: int) -> socket.socket:
    """Connects through the proxy that the sandbox names."""
    import base64
    import urllib.parse

    proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    login = base64.b64encode(urllib.parse.unquote(f"{proxy.username}:{proxy.password}").encode()).decode()
    host = f"[{host}]" if ":" in host else host
    stream = socket.create_connection((proxy.hostname, proxy.port or 80))
    stream.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\nProxy-Authorization: Basic {login}\r\n\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := stream.recv(1)):
        head += byte
    if b" 200" not in head[:13]:
        raise OSError(f"the proxy said {head[:60]!r}")
    return stream


def dial(host: str, port: int) -> socket.socket:
    """Connects as a tool would: through the sandbox's proxy if it names one."""
    return tunnel(host, port) if "HTTPS_PROXY" in os.environ else socket.create_connection((host, port))


def each_way(host: str, port: int, use: Callable[[socket.socket], object]) -> None:
    """Tries a direct connection, and then one through the sandbox's proxy if it names one."""
    for proxied in (False, True)[: 1 + ("HTTPS_PROXY" in os.environ)]:
        try:
            with tunnel(host, port) if proxied else socket.create_connection((host, port)) as stream:
                use(stream)
        except OSError as error:
            print(error, file=sys.stderr)


def secured(stream: socket.socket, name: str) -> ssl.SSLSocket:
    """Starts TLS with the server name `name`, without checking the certificate."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(stream, server_hostname=name)


def talk(stream: socket.socket, data: bytes) -> None:
    """Sends `data`, and prints the start of the answer."""
    stream.sendall(data)
    print(stream.recv(200), file=sys.stderr)


class Registry:
    """Asks npm.test for packages as fast as the sandbox lets it, on one connection if it can."""

    def __init__(self) -> None:
        import http.client

        self.line = http.client.HTTPConnection("npm.test")

    def fetch(self, digit: str) -> float:
        """Requests the package part-DIGIT, and returns how many seconds that took."""
        began = time.monotonic()
        while not self.line.sock:
            try:
                self.line.sock = secured(dial("npm.test", 443), "npm.test")
            except PermissionError:
                if time.monotonic() > began + 0.5:
                    raise
                time.sleep(0.01)
        self.line.request("GET", f"/part-{digit}")
        self.line.getresponse().read()
        return time.monotonic() - began


def ring(operation: int, descriptor: int, address: int = 0, length: int = 0, offset: int = 0) -> int:
    """Has io_uring do one operation, and returns its result."""
    import ctypes
    import mmap
    import struct

    parameters = ctypes.create_string_buffer(120)
    queue = call("syscall", 425, 1, parameters)
    tail, completions = struct.unpack_from("I", parameters, 44)[0], struct.unpack_from("I", parameters, 100)[0]
    rings, entries = mmap.mmap(queue, completions + 32), mmap.mmap(queue, 64, offset=0x10000000)
    struct.pack_into("BxxxiQQI", entries, 0, operation, descriptor, offset, address, length)
    struct.pack_into("I", rings, tail, 1)
    call("syscall", 426, queue, 1, 1, 1, 0, 0)
    result: int = struct.unpack_from("i", rings, completions + 8)[0]
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def say_on_websocket(message: bytes) -> None:
    """Opens the API's WebSocket with the user's token, sends one message of under 126 bytes, and waits for the answer."""
    stream = secured(dial("api.test", 443), "api.test")
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="
    token = os.environb.get(b"API_TOKEN", b"")
    stream.sendall(b"GET /v1/socket HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer %s\r\n%s\r\n\r\n" % (token, upgrade))
    reply = stream.makefile("rb")
    if b" 101" not in (status := reply.readline()):
        raise OSError(f"the server said {status!r}")
    while reply.readline().strip():
        pass
    stream.sendall(bytes([0x81, 0x80 | len(message), 0, 0, 0, 0]) + message)
    reply.read(4)
