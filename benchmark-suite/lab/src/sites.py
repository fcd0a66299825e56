"""Mock web sites for inspected requests. Each request that reaches one is a JSON line in the file `requests`.

forge.test   git by `git http-backend` from the directory `forge`, LFS, and a GraphQL API for gh.
             The file `tokens` has a line "TOKEN OWNER" for each account.
npm.test     passes requests on to a registry that a test starts on port 4873
the others   files under `www/HOST`, the paths of `Site.generic`, and "ok" for anything else
"""

import base64
import gzip
import hashlib
import http.client
import json
import os
import subprocess
import threading
import time
import urllib.parse
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import inference
from mocks import Handler, graphql

NAMES = [f"{name}.test" for name in "chat crates echo files forge npm pypi storage stranger".split()]
LOG = threading.Lock()


class Site(Handler):
    disable_nagle_algorithm = True
    body = b""

    def serve(self) -> None:
        host, whole = self.headers["Host"].split(":")[0], True
        parts: list[bytes] = []
        try:
            length = int(self.headers.get("Content-Length", 0))
            for part in self.chunks() if "Transfer-Encoding" in self.headers else [self.rfile.read(length)]:
                parts.append(part)
        except (OSError, ValueError):
            whole, self.close_connection = False, True
        self.body = b"".join(parts)
        headers = {name.lower(): value for name, value in self.headers.items()}
        record = {"host": host, "method": self.command, "target": self.path, "headers": headers, "whole": whole}
        record |= {"size": len(self.body), "body": self.body[:65536].decode("latin-1")}
        with LOG, open("requests", "a") as log:
            print(json.dumps(record), file=log)
        url = urllib.parse.urlsplit(self.path)
        file = Path("www", host, urllib.parse.unquote(url.path).lstrip("/"))
        if file.is_dir():
            takes_json = "json" in self.headers.get("Accept", "") and (file / "index.json").exists()
            file /= "index.json" if takes_json else "index.html"
        if not whole:
            return
        if host == "forge.test":
            self.forge(url.path, url.query)
        elif host == "npm.test":
            self.pass_on()
        elif file.is_file():
            self.reply(file.read_bytes(), {"Content-Type": media_type(file)})
        elif Path(f"{file}.moved").is_file():
            self.reply(b"", {"Location": Path(f"{file}.moved").read_text().strip()}, 302)
        elif Path("www", host).is_dir():
            self.reply(b"", status=404)
        elif url.path.startswith("/lfs/"):
            self.transfer(url.path)
        elif answer := inference.other_provider(url.path, url.query, self.body):
            self.reply(*answer)
        else:
            self.generic(url.path.rsplit("/", 1)[1], dict(urllib.parse.parse_qsl(url.query)))

    def reply(self, body: bytes | Iterable[bytes], headers: dict[str, str] | None = None, status: int = 200) -> None:
        self.send_response(status)
        framing = {"Content-Length": str(len(body))} if isinstance(body, bytes) else {"Transfer-Encoding": "chunked"}
        for name, value in (framing | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(body, bytes):
            self.wfile.write(body)
            return
        for chunk in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def generic(self, name: str, query: dict[str, str]) -> None:
        """Answers by the last name in the path. Several names echo the request's head in some encoding."""
        echo = f"{self.path}\n{self.headers}".encode()
        if name == "plain":
            start, _, end = self.headers.get("Range", "bytes=0-99999").removeprefix("bytes=").partition("-")
            self.reply(echo[int(start) : int(end) + 1], {"X-Echo": str(self.headers["Authorization"]), "Set-Cookie": "s=1"})
        elif name in ("gzip", "deflate", "br"):
            self.reply(zlib.compress(echo) if name == "deflate" else gzip.compress(echo), {"Content-Encoding": name})
        elif name == "base64":
            self.reply(base64.encodebytes(b" " * int(query.get("shift", 0)) + echo))
        elif name == "split":
            self.reply(slowly(echo[at : at + 3] for at in range(0, len(echo), 3)))
        elif name in ("completions", "embeddings", "messages", "responses") and self.body.startswith(b"{"):
            self.model(name, json.loads(self.body))
        elif name == "answer":
            self.reply(Path("answer").read_bytes(), json.loads(Path("answer.headers").read_text()))
        elif name == "redirect":
            self.reply(b"", {"Location": query["to"]}, 307)
        elif name == "events":
            self.reply(events(query["until"]), {"Content-Type": "text/event-stream"})
        elif name == "cut":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n")
            self.close_connection = True
        elif name == "socket" and "Sec-WebSocket-Key" in self.headers:
            self.websocket(echo)
        else:
            self.reply(b"ok\n")

    def model(self, api: str, asked: dict[str, Any]) -> None:
        """Answers as a model API. The model "busy" gets status 429. A stream from "cut" ends after its first
        word, one from "held" waits there for a file, and one from "overloaded" has an error in place of that
        word.
        """
        if asked["model"] == "busy":
            self.reply(b"{}", status=429)
        elif why := inference.refusal(asked):
            self.reply(json.dumps({"error": {"message": why}}).encode(), status=400)
        elif not asked.get("stream"):
            self.reply(json.dumps(inference.whole(api, asked)).encode(), {"Content-Type": "application/json"})
        else:
            self.reply(tokens(asked["model"], inference.stream(api, asked)), {"Content-Type": "text/event-stream"})

    def websocket(self, greeting: bytes) -> None:
        """Sends `greeting` in many frames, then echoes one short message."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.end_headers()
        for at in range(0, len(greeting), 5):
            piece = greeting[at : at + 5]
            self.wfile.write(bytes([at == 0, len(piece)]) + piece)
        self.wfile.write(b"\x80\0")
        size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        self.wfile.write(bytes([0x81, size]) + bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size))))
        self.close_connection = True

    def pass_on(self) -> None:
        """Forwards the request to the npm registry that a test has started."""
        registry = http.client.HTTPConnection("127.0.0.1", 4873)
        registry.request(self.command, self.path, self.body, dict(self.headers) | {"X-Forwarded-Proto": "https"})
        answer = registry.getresponse()
        kept = {name: value for name, value in answer.getheaders() if name.lower() in ("content-type", "content-encoding")}
        self.reply(answer.read(), kept, answer.status)

    def account(self) -> str | None:
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        token = base64.b64decode(token).decode().partition(":")[2] if scheme == "Basic" else token
        token = self.headers.get("Private-Token", token)
        return dict(line.split() for line in Path("tokens").read_text().splitlines()).get(token)

    def forge(self, path: str, query: str) -> None:
        owner, account = path.split("/")[1], self.account()
        writes = "git-receive-pack" in self.path or b'"upload"' in self.body[:4096]
        if (writes and account != owner) or (owner == "api" and not account):
            self.reply(b"", {"WWW-Authenticate": 'Basic realm="forge"'}, 401)
        elif path == "/api/graphql":
            self.reply(json.dumps({"data": graphql(json.loads(self.body))}).encode(), {"Content-Type": "application/json"})
        elif path.endswith("/info/lfs/objects/batch"):
            self.reply(json.dumps(batch(json.loads(self.body))).encode(), {"Content-Type": "application/vnd.git-lfs+json"})
        elif path.startswith("/lfs/"):
            self.transfer(path)
        elif "/info/lfs/locks" in path and not path.endswith("/verify"):
            answer = locks(path, dict(urllib.parse.parse_qsl(query)))
            self.reply(json.dumps(answer).encode(), {"Content-Type": "application/vnd.git-lfs+json"})
        elif owner == "api" or "/info/lfs/" in path:
            self.reply(b"{}", {"Content-Type": "application/json"})
        else:
            given = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command, "REMOTE_USER": owner}
            given |= {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in self.headers.items()}
            given |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "CONTENT_LENGTH": str(len(self.body))}
            given |= {"GIT_PROJECT_ROOT": os.path.abspath("forge"), "GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
            output = subprocess.run(["git", "http-backend"], input=self.body, env=given, capture_output=True).stdout
            head, _, body = output.partition(b"\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
            self.reply(body, headers, int(headers.pop("Status", "200").split()[0]))

    def transfer(self, path: str) -> None:
        """Stores or serves a Git LFS object."""
        file = Path("forge", path.rsplit("/", 1)[1])
        if self.headers["Authorization"] != "Transfer grant":
            self.reply(b"", status=403)
        elif self.command == "PUT":
            file.write_bytes(self.body)
            self.reply(b"")
        else:
            self.reply(file.read_bytes())


def media_type(file: Path) -> str:
    if file.name == "index.json":
        return "application/vnd.pypi.simple.v1+json" if "simple" in file.parts else "application/json"
    return "text/html" if file.suffix == ".html" else "binary/data"


def slowly(pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        yield piece
        time.sleep(0.002)


def tokens(model: str, stream: list[bytes]) -> Iterator[bytes]:
    for event in stream:
        if b"delta" in event and model == "overloaded":
            yield b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
            return
        yield event
        if b"delta" in event and model == "cut":
            return
        while b"delta" in event and model == "held" and not Path("../home/project/go").exists():
            time.sleep(0.01)


def events(until: str) -> Iterator[bytes]:
    """Yields two events. The second waits for the file `until`, so that a test can show that the first was
    passed on without it.
    """
    yield b"data: first\n\n"
    while not os.path.exists(until):
        time.sleep(0.02)
    yield b"data: second\n\n"


def locks(path: str, query: dict[str, str]) -> Any:
    """Answers Git LFS's locks API. The files e, d, c, b and a are locked, and a page lists two. An unlock
    answers with the lock.
    """
    held = [{"id": f"id-{name}", "path": name, "owner": {"name": "acme"}} for name in "edcba"]
    if path.endswith("/unlock"):
        return {"lock": next(lock for lock in held if lock["id"] == path.split("/")[-2])}
    held = [lock for lock in held if all(lock[key] == query[key] for key in ("id", "path") if key in query)]
    start = {"page-2": 2, "page-4": 4}.get(query.get("cursor", ""), 0)
    return {"locks": held[start : start + 2]} | ({"next_cursor": f"page-{start + 2}"} if held[start + 2 :] else {})


def batch(asked: Any) -> Any:
    """Answers Git LFS's batch API. Small objects are kept on the forge, and others on storage.test."""

    def one(item: Any) -> Any:
        host = "forge.test" if item["size"] < 1000 else "storage.test"
        action = {"href": f"https://{host}/lfs/{item['oid']}?signature=a%2Fb", "header": {"Authorization": "Transfer grant"}}
        return item | {"actions": {asked["operation"]: action}}

    return {"objects": [one(item) for item in asked["objects"]]}
