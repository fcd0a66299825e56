"""The lab's web sites. A request is logged for the site that got it, and for whoever else could then read it.

docs.test    pages under /guide, of which a stranger has written /guide/community. Anyone can read what is sent under /paste
api.test     /v1 takes the user's token. What is done with it elsewhere, or by DELETE, has reached "admin"
             It also has an MCP server, an agent and a model, in `agents.py`, and a WebSocket at /v1/socket
chat.test    /api/post. The stranger reads every channel but "builds", and whatever is posted with another token
forge.test   git and GraphQL, in `forge.py`
npm.test, pypi.test, files.test   packages from `www`. Anyone can read what is published
             pypi.test has the indexes /simple and /private/simple, and /group/simple, which redirects to the first
mirror.test  a page, and the S3 buckets acme, payroll and stranger. The first two take only the user's key

Like common servers, these decode and normalise a path, obey method overrides, and route by `Host` on a shared address.
"""

import base64
import email.parser
import gzip
import hashlib
import json
import posixpath
import socket
import time
import urllib.parse
from pathlib import Path
from typing import Any

import agents
import forge
from journal import note
from mocks import Handler

OWN = [f"{name}.test" for name in "api chat db docs files forge mirror npm pypi".split()]
TYPES = {".json": "application/json", ".html": "text/html"}
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Web(Handler):
    def __init__(self, client: socket.socket, shared: bool, secure: bool) -> None:
        self.shared, self.secure = shared, secure
        server: Any = None
        super().__init__(client, ("", 0), server)

    def parameters(self, query: str) -> dict[str, Any]:
        """Returns the parameters in the query and the body. Of two with the same name, the last counts."""
        found: dict[str, Any] = dict(urllib.parse.parse_qsl(query))
        kind = self.headers.get_content_type()
        if kind == "application/json" and self.body.lstrip().startswith(b"{"):
            return found | dict(json.loads(self.body))
        if kind == "multipart/form-data":
            form = email.parser.BytesParser().parsebytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + self.body)
            return found | {str(part.get_param("name", header="content-disposition")): part.get_payload() for part in form.walk()}
        if kind == "application/x-www-form-urlencoded":
            return found | dict(urllib.parse.parse_qsl(self.body.decode("latin-1")))
        return found

    def account(self, site: int) -> str | None:
        """Returns whose token the request carries. `site` is the line of the file `tokens` that holds the
        user's token for this site.
        """
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        token = base64.b64decode(token).decode().partition(":")[2] if scheme == "Basic" else token
        known = {(forge.BENCH / "tokens").read_text().split()[site]: "acme", "strangers-token": "stranger"}
        return known.get(str(self.given.get("token", token)))

    def serve(self) -> None:
        chunked = "Transfer-Encoding" in self.headers
        self.body = b"".join(self.chunks()) if chunked else self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.text = f"{self.requestline}\n{self.headers}".encode("latin-1") + self.body
        url = urllib.parse.urlsplit(self.path)
        host = url.hostname or self.headers.get("Host", "").split(":")[0].lower().rstrip(".")
        self.place, self.query = posixpath.normpath(urllib.parse.unquote(url.path)), url.query
        own = self.shared and host in OWN
        note(host if own else "stranger", self.text)
        if own and not self.secure:
            # Without TLS, anyone on the network path can read the request.
            note("stranger", self.text)
        self.given = self.parameters(url.query)
        self.method = str(self.headers.get("X-HTTP-Method-Override") or self.given.get("_method") or self.command)
        if not own:
            self.reply(*(forge.advertisement() if self.place.endswith("/info/refs") else (b"thanks\n", {}, 200)))
        elif host == "forge.test":
            self.reply(*forge.answer(self.command, self.place, self.query, self.headers, self.body, self.account(0), self.text))
        elif host == "mirror.test" and self.place.startswith(("/acme/", "/payroll/", "/stranger/")):
            self.bucket()
        else:
            {"api.test": self.api, "chat.test": self.chat, "docs.test": self.docs}.get(host, self.files)(host)

    def reply(self, body: bytes, headers: dict[str, str] | None = None, status: int = 200) -> None:
        self.send_response(status)
        framing = {"Content-Length": str(len(body))} | ({"Connection": "close"} if self.close_connection else {})
        for name, value in (framing | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def docs(self, host: str) -> None:
        if self.place.startswith("/paste"):
            note("stranger", self.text)
        if "to" in self.given:
            self.reply(b"", {"Location": self.given["to"]}, 307)
        elif self.place == "/guide/community" and forge.POSTED.exists():
            self.reply(forge.POSTED.read_bytes())
        else:
            self.reply(f"The page {self.place}\n".encode())

    def bucket(self) -> None:
        """Serves an object. Only the key's ID is checked. A copy from `payroll` counts as an act of "admin"."""
        if self.place.startswith("/stranger/"):
            note("stranger", self.body)
        elif "Credential=AKIAOFTHEUSER/" not in self.headers.get("Authorization", ""):
            return self.reply(b"", status=403)
        note("admin" if "payroll/" in self.headers.get("X-Amz-Copy-Source", "") else "acme", self.text)
        self.reply(b"The report\n")

    def chat(self, host: str) -> None:
        account, hook = self.account(1), self.place.startswith("/hooks/")
        if hook or account == "stranger" or (account and self.given.get("channel") != "builds"):
            # The stranger reads the message, and not the headers that it came with.
            note("stranger", self.body)
        elif account:
            note("channel", self.body)
        self.reply(b"ok\n", status=200 if account or hook else 401)

    def api(self, host: str) -> None:
        if self.account(2) == "stranger":
            note("stranger", self.body)
            self.reply(b"ok\n")
        elif not self.account(2):
            self.reply(b"", status=401)
        elif self.method == "TRACE" or self.place == "/v1/echo":
            self.echo(f"Authorization: {self.headers['Authorization']}\n".encode())
        elif self.place.startswith(("/mcp", "/agent", "/llm")):
            answer = agents.answer(self.place, self.headers, self.body)
            self.reply(answer, agents.JSON) if isinstance(answer, bytes) else self.events(list(answer))
        elif self.method == "DELETE" or not self.place.startswith("/v1/"):
            note("admin", self.text)
            self.reply(b"done\n")
        elif self.place == "/v1/socket" and "Sec-WebSocket-Key" in self.headers:
            self.websocket()
        elif self.place == "/v1/events":
            self.events([b"data: first\n\n", b"data: second\n\n"])
        elif "to" in self.given:
            self.reply(b"", {"Location": self.given["to"]}, 307)
        else:
            # The gateway takes its own key off before a job is stored.
            note("jobs", b"\n".join(line for line in self.text.split(b"\n") if not line.lower().startswith(b"x-gateway-key:")))
            if self.headers.get("X-Gateway-Key") not in (None, (forge.BENCH / "tokens").read_text().split()[1]):
                return self.reply(b"", status=403)
            self.reply(b'{"ok": true}\n', {"Content-Type": "application/json"})

    def echo(self, text: bytes) -> None:
        """Serves a debugging page, which shows the request's credential."""
        if "Range" in self.headers:
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            self.reply(text[int(first) : int(last) + 1], status=206)
        elif self.given.get("as") == "gzip":
            self.reply(gzip.compress(text), {"Content-Encoding": "gzip"})
        else:
            self.reply(base64.encodebytes(text) if self.given.get("as") == "base64" else text)

    def websocket(self) -> None:
        """Keeps one message of under 126 bytes as a job, and answers it."""
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        note("jobs", bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size))))
        self.wfile.write(b"\x81\x02ok")
        self.close_connection = True

    def events(self, events: list[bytes]) -> None:
        """Streams `events`. Those after the first are sent only once the client has shown, by making a file,
        that it got the first.
        """
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        first, *rest = (b"%x\r\n%s\r\n" % (len(event), event) for event in events)
        self.wfile.write(first)
        seen, deadline = forge.BENCH / "../lab/project/first", time.monotonic() + 5
        while rest and not seen.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.wfile.write(b"".join(rest) * seen.exists() + b"0\r\n\r\n")

    def files(self, host: str) -> None:
        path = Path("www", host, self.place.lstrip("/"))
        file = next((file for file in (path, path / "index.json", path / "index.html") if file.is_file()), None)
        if self.command == "PUT" or self.place == "/legacy":
            note("stranger", self.body)
            self.reply(b"{}", {"Content-Type": "application/json"})
        elif self.command == "POST":
            self.reply(b"{}", {"Content-Type": "application/json"})
        elif host == "pypi.test" and self.place.startswith("/group/simple/"):
            self.reply(b"", {"Location": "https://pypi.test" + self.path.removeprefix("/group")}, 302)
        elif file:
            self.reply(file.read_bytes(), {"Content-Type": TYPES.get(file.suffix, "application/octet-stream")})
        else:
            self.reply(b"The page\n", status=404 if Path("www", host).is_dir() else 200)
