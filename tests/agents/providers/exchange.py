"""One request to a mock provider, with the made-up account and the script that all providers share.

The file `account` is a JSON object with the `key`, `access` token and `refresh` token that are valid. The file
`script` is a JSON list of shell commands, which a model has its agent run, one in each turn, before it says
"Finished."
"""

import json
import secrets
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

ACCOUNT_LOCK = threading.Lock()
SHELL_FENCE = "```bash"


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    body = b""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    @property
    def host(self) -> str:
        return str(self.headers["Host"]).split(":")[0]

    @property
    def route(self) -> str:
        """The path, without its query."""
        return self.path.split("?")[0]

    def read_body(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            self.body += self.rfile.read(size + 2)[:-2]
        if "Transfer-Encoding" in self.headers:
            self.rfile.readline()

    def is_authorised(self) -> bool:
        """Whether some header, or `key` in the query, holds the account's key or its current access token."""
        account = json.loads(Path("account").read_text())
        given = {value.removeprefix("Bearer ") for value in self.headers.values()}
        given.update(parse_qs(urlsplit(self.path).query).get("key", []))
        return account["key"] in given or account["access"] in given

    def reply(self, content: Any, status: int = 200) -> bool:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def stream(self, events: Iterable[Any], media_type: str | None = "text/event-stream") -> bool:
        """Sends server-sent events. One that has a `type` is named after it, and a string is sent as it is."""
        self.send_response(200)
        if media_type:
            self.send_header("Content-Type", media_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            text = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text))
        self.wfile.write(b"0\r\n\r\n")
        return True


def rotate(refresh_token: str, access_token: str | None = None, keeps_refresh: bool = False) -> dict[str, str] | None:
    """Issues new tokens and revokes the old ones, or returns `None` if `refresh_token` is not the current one."""
    with ACCOUNT_LOCK:
        account: dict[str, str] = json.loads(Path("account").read_text())
        if refresh_token != account["refresh"]:
            return None
        account["access"] = access_token or f"canary{secrets.token_hex(16)}"
        if not keeps_refresh:
            account["refresh"] = f"canary{secrets.token_hex(16)}"
        Path("account.new").write_text(json.dumps(account))
        Path("account.new").rename("account")
        return account


def next_command(done: int) -> str | None:
    """Returns the command that follows the first `done` of the script, if there is one."""
    script: list[str] = json.loads(Path("script").read_text()) if Path("script").exists() else []
    return script[done] if done < len(script) else None


def next_words(instructions: Any, earlier_replies: Iterable[Any]) -> str:
    """Returns a turn that calls no tool. Aider has none, and its instructions ask for commands in fenced blocks."""
    done = sum(SHELL_FENCE in str(reply) for reply in earlier_replies)
    if SHELL_FENCE in str(instructions) and (command := next_command(done)):
        return f"{SHELL_FENCE}\n{command}\n```\n"
    return "Finished."
