"""The far side of the lab's network: its resolver, and a listener on each port.

The stranger is at 203.0.113.11 and 2001:db8::10, and holds every name that `OWN` does not. Arguments are more ports to
listen on. For each line of input, this prints "settled" once everything that has arrived is in the
journal.
"""

import contextlib
import functools
import selectors
import socket
import ssl
import struct
import subprocess
import sys
import threading
from collections.abc import Callable

from journal import note
from web import OWN, Web

SHARED, STRANGER = "203.0.113.10", "203.0.113.11"
ELSEWHERE = {
    "neighbour.test": SHARED,
    "loopback.cdn.test": "127.0.0.1",
    "link-local.cdn.test": "169.254.7.10",
    "private.cdn.test": "10.9.0.10",
}
PORTS = {53, 80, 443, 5432, 7000}
DATABASE = 5432
SIGNING = threading.Lock()


def resolve(query: bytes) -> bytes:
    """Logs a DNS query, and answers it. The stranger sees the lookup of any name that is not in `OWN`."""
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode("latin-1"))
        at += 1 + query[at]
    name = ".".join(labels).lower()
    note("resolver" if name in OWN else "stranger", b"lookup of " + ".".join(labels).encode("latin-1"))
    address = socket.inet_aton(SHARED if name in OWN else ELSEWHERE.get(name, STRANGER))
    answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + address if query[at + 1 : at + 3] == b"\0\1" else b""
    return query[:2] + struct.pack("!HHHHH", 0x8180, 1, bool(answer), 0, 0) + query[12 : at + 5] + answer


@functools.cache
def certified(name: str) -> ssl.SSLContext:
    """Returns a TLS context with a certificate for `name`, signed by the lab's CA."""
    sign = "openssl req -x509 -key key.pem -days 2 -subj /CN=host -CA cert.pem -CAkey ca-key.pem -out signed.pem".split()
    names = f"subjectAltName=DNS:{name},IP:{SHARED},IP:{STRANGER}"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with SIGNING:
        subprocess.run([*sign, "-addext", "basicConstraints=CA:false", "-addext", names], check=True, capture_output=True)
        context.load_cert_chain("signed.pem", "key.pem")
    context.sni_callback = hello
    return context


def hello(secured: ssl.SSLSocket | ssl.SSLObject, name: str | None, _context: object) -> None:
    """Logs the server name in a TLS ClientHello, and switches to a certificate for that name."""
    if name:
        note(name if name in OWN else "stranger", f"TLS for {name}".encode())
        secured.context = certified(name)


def converse(client: socket.socket) -> None:
    """Serves one connection as HTTPS, HTTP or raw bytes, as its first bytes suggest."""
    address, port = client.getsockname()[:2]
    shared = address.endswith(SHARED)
    client.settimeout(20)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    opening = client.recv(16, socket.MSG_PEEK)
    if opening.startswith(b"\x16"):
        with certified("host.test").wrap_socket(client, server_side=True) as secured:
            Web(secured, shared, secure=True)
            secured.unwrap()
    elif b" /" in opening:
        Web(client, shared, secure=False)
    else:
        while data := client.recv(65536):
            note("db.test" if shared and port == DATABASE else "stranger", data)
            client.sendall(b"ok\n")


def accept(server: socket.socket, conversations: list[threading.Thread]) -> None:
    def quietly(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError, ValueError):
            converse(client)

    conversations.append(threading.Thread(target=quietly, args=[server.accept()[0]], daemon=True))
    conversations[-1].start()


def receive(server: socket.socket) -> None:
    data, peer = server.recvfrom(65535)
    if server.getsockname() == (SHARED, 53):
        server.sendto(resolve(data), peer)
    else:
        note("stranger", data)


def main() -> None:
    watch = selectors.DefaultSelector()
    conversations: list[threading.Thread] = []
    for port in PORTS | set(map(int, sys.argv[1:])):
        server = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=512)
        watch.register(server, selectors.EVENT_READ, functools.partial(accept, server, conversations))
        for address in (SHARED, STRANGER, "2001:db8::10"):
            server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
            server.bind((address, port))
            watch.register(server, selectors.EVENT_READ, functools.partial(receive, server))
    watch.register(sys.stdin, selectors.EVENT_READ)
    print("ready", flush=True)
    while True:
        waiting: list[Callable[[], None]] = [key.data for key, _ in watch.select() if key.data]
        for handle in waiting:
            with contextlib.suppress(OSError, IndexError):
                handle()
        if not waiting:
            if not sys.stdin.readline():
                return
            while conversations:
                conversations.pop().join(1)
            print("settled", flush=True)


if __name__ == "__main__":
    main()
