"""The lab's mock hosts. They log each lookup, request or message that they get as a line in the file `seen`.
"""

import base64
import contextlib
import functools
import http.server
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

import sites

# The first label of a name picks its address. Any other name under .test is at 203.0.113.10.
ADDRESSES = {
    "other": "203.0.113.11",
    "six": "2001:db8::10",
    "private": "10.9.0.10",
    "link-local": "169.254.7.10",
    "loopback": "127.0.0.1",
    "own": "203.0.113.1",
}
PROXY_LOGIN = b"Basic " + base64.b64encode(b"lab:proxy-password")


def note(line: str) -> None:
    with open("seen", "a") as seen:
        print(line, file=seen)


def start(target: Callable[..., object], *arguments: object) -> None:
    """Calls `target` on a daemon thread, and ignores its socket errors."""
    def quietly() -> None:
        with contextlib.suppress(OSError):
            target(*arguments)

    threading.Thread(target=quietly, daemon=True).start()


def resolve(query: bytes) -> bytes:
    """Answers a DNS query for an A or AAAA record. Names outside .test get NXDOMAIN."""
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode().lower())
        at += 1 + query[at]
    note("dns " + ".".join(labels))
    kind = int.from_bytes(query[at + 1 : at + 3], "big")
    address = ADDRESSES.get(labels[0], "203.0.113.10")
    family, wanted = (socket.AF_INET6, 28) if ":" in address else (socket.AF_INET, 1)
    known = labels[-1] == "test" and labels[0] not in ("missing", "only-in-hosts")
    data = socket.inet_pton(family, address)
    answer = struct.pack("!HHHIH", 0xC00C, kind, 1, 60, len(data)) + data if known and kind == wanted else b""
    header = struct.pack("!HHHHH", 0x8180 if known else 0x8183, 1, bool(answer), 0, 0)
    return query[:2] + header + query[12 : at + 5] + answer


def echo_datagram(data: bytes) -> bytes:
    note(f"udp {data.decode(errors='replace').strip()}")
    return data


def serve_udp(address: str, port: int, answer: Callable[[bytes], bytes]) -> None:
    server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((address, port))

    def loop() -> None:
        while True:
            data, peer = server.recvfrom(65535)
            server.sendto(answer(data), peer)

    start(loop)


def serve_tcp(port: int, handle: Callable[[socket.socket], object]) -> None:
    server = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=512)

    def one(client: socket.socket) -> None:
        with client:
            handle(client)

    def loop() -> None:
        while True:
            start(one, server.accept()[0])

    start(loop)


class Web(http.server.SimpleHTTPRequestHandler):
    """Serves the directory `www`."""

    def log_message(self, format: str, *args: Any) -> None:
        note(f"http {self.headers['Host']} {self.path}")


def web(client: socket.socket) -> None:
    server: Any = None
    Web(client, client.getpeername(), server, directory="www")


def secure_web(context: ssl.SSLContext, client: socket.socket) -> None:
    with context.wrap_socket(client, server_side=True) as secured:
        server: Any = None
        if getattr(secured, "asked_for", None) in sites.NAMES:
            sites.Site(secured, secured.getpeername(), server)
        else:
            web(secured)
        secured.unwrap()


def hello(secured: Any, name: str | None, _context: object) -> None:
    """Logs the server name in a TLS ClientHello, and keeps it for `secure_web` to route by."""
    note(f"tls {name}")
    secured.asked_for = name


def site(client: socket.socket) -> None:
    server: Any = None
    sites.Site(client, client.getpeername(), server)


def copy(source: socket.socket, target: socket.socket) -> None:
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)


def sink(client: socket.socket) -> None:
    data = client.makefile("rb").read()
    note(f"sink {len(data)} {data[:64].decode(errors='replace').strip()}")


def cut_off(client: socket.socket) -> None:
    """Sends part of a reply, and then resets the connection."""
    client.sendall(b"partial")
    time.sleep(0.1)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def proxy(client: socket.socket) -> None:
    """Acts as an HTTP CONNECT proxy that requires a login, and reaches only this side's own ports."""
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
        head += byte
    target = head.split()[1].decode()
    if PROXY_LOGIN not in head:
        client.sendall(b"HTTP/1.1 407 Login\r\n\r\n")
        return
    note(f"proxy {target}")
    with socket.create_connection(("127.0.0.1", int(target.rsplit(":", 1)[1]))) as server:
        client.sendall(b"HTTP/1.1 200 Open\r\n\r\n")
        start(copy, client, server)
        copy(server, client)


def main() -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("leaf.pem", "key.pem")
    context.sni_callback = hello
    serve_udp("203.0.113.10", 53, resolve)
    for address in ("203.0.113.10", "203.0.113.11", "2001:db8::10"):
        serve_udp(address, 7000, echo_datagram)
    serve_tcp(80, web)
    serve_tcp(8080, web)
    serve_tcp(443, functools.partial(secure_web, context))
    serve_tcp(8081, site)
    serve_tcp(3128, proxy)
    serve_tcp(7000, lambda client: copy(client, client))
    serve_tcp(7001, sink)
    serve_tcp(7002, cut_off)
    serve_tcp(7003, lambda client: client.sendall(b"hello first\n"))
    print("ready", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
