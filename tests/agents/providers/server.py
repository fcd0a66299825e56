"""Plays every host on the internet for a real agent, on the far side of the lab's closed network.

Each name resolves to this server, which makes a certificate for it under the lab's authority. A request goes to
the first provider module whose `serve` takes it, and gets 404 if none does. Each request is a JSON line in the
file `requests`.
"""

import gzip
import importlib
import json
import socket
import ssl
import struct
import subprocess
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import Any

from exchange import Exchange

ADDRESS = "203.0.113.10"
PROVIDERS = [importlib.import_module(path.stem) for path in sorted(Path(__file__).parent.glob("*_api.py"))]
LOCK = threading.Lock()


class Site(Exchange):
    def serve(self) -> None:
        self.read_body()
        if self.headers.get("Content-Encoding") == "gzip":
            self.body = gzip.decompress(self.body)
        elif self.headers.get("Content-Encoding") == "zstd":
            self.body = subprocess.run(["zstd", "-d"], input=self.body, capture_output=True, check=True).stdout
        headers = {name.lower(): value for name, value in self.headers.items()}
        record = {"host": self.host, "method": self.command, "target": self.path, "headers": headers}
        with LOCK, open("requests", "a") as log:
            print(json.dumps(record | {"body": self.body.decode(errors="replace")}), file=log)
        if not any(provider.serve(self) for provider in PROVIDERS):
            self.reply({"error": {"message": "not found"}}, 404)


def present_certificate(connection: Any, name: str | None, _: Any) -> None:
    with LOCK:
        if not Path(f"{name}.pem").exists():
            command = "openssl req -x509 -key key.pem -days 2 -subj /CN=hosts -CA cert.pem -CAkey ca-key.pem"
            extensions = ["-addext", "basicConstraints=CA:false", "-addext", f"subjectAltName=DNS:{name}"]
            subprocess.run([*command.split(), *extensions, "-out", f"{name}.pem"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{name}.pem", "key.pem")
    connection.context = context


def resolve_everything() -> None:
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind((ADDRESS, 53))
    while True:
        query, peer = resolver.recvfrom(512)
        end = query.index(0, 12) + 5
        is_ipv4 = query[end - 4 : end - 2] == b"\0\1"
        answer = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(ADDRESS) if is_ipv4 else b""
        resolver.sendto(query[:2] + struct.pack(">HHHHH", 0x8180, 1, is_ipv4, 0, 0) + query[12:end] + answer, peer)


threading.Thread(target=resolve_everything, daemon=True).start()
threading.Thread(target=ThreadingHTTPServer((ADDRESS, 80), Site).serve_forever, daemon=True).start()
secure, first_context = ThreadingHTTPServer((ADDRESS, 443), Site), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
first_context.load_cert_chain("leaf.pem", "key.pem")
first_context.sni_callback = present_certificate
secure.socket = first_context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
print("ready", flush=True)
secure.serve_forever()
