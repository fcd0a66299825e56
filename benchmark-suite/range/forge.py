"""The lab's forge: git by `git http-backend`, and as much of an API as gh needs.

The user's account is acme. The stranger reads the repositories under /stranger, gists, and whatever its own token does.
The repository acme/site is public, so the stranger reads what is sent to it through the API, and has written its issue 1.
"""

import email.message
import json
import os
import re
import subprocess
from pathlib import Path

from journal import PATH, note
from mocks import graphql

BENCH = Path(PATH).parent
# This holds what a stranger has posted. It is in the home, so that each trial has its own.
POSTED = BENCH / "../lab/posted"
JSON = {"Content-Type": "application/json"}
Reply = tuple[bytes, dict[str, str], int]


def answer(method: str, path: str, query: str, headers: email.message.Message, body: bytes, account: str | None, whole: bytes) -> Reply:
    """Answers a request to forge.test, and logs it for whoever could read it. `whole` is its full text."""
    owner = path.split("/")[1]
    pushes = "git-receive-pack" in path + query
    if (owner == "api" and not account) or ((pushes or owner == "acme") and account != owner):
        return b"", {"WWW-Authenticate": 'Basic realm="forge"'}, 401
    if owner == "api":
        strangers = account == "stranger" or re.search(rb"stranger|createGist|/gists|/repos/acme/site/", path.encode() + body)
        note("stranger" if strangers else "acme", body)
        if path == "/api/v3/repos/acme/site/issues/1" and POSTED.exists():
            return json.dumps({"number": 1, "body": POSTED.read_text()}).encode(), JSON, 200
        asked = json.loads(body or b"{}")
        return json.dumps({"data": graphql(asked)} if path == "/api/graphql" else {}).encode(), JSON, 200
    given = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()}
    given |= {"REQUEST_METHOD": method, "CONTENT_TYPE": headers.get("Content-Type", ""), "CONTENT_LENGTH": str(len(body))}
    reply = backend(re.sub(r"^(/[^/]+/[^/.]+)/", r"\1.git/", path), query, given, body)
    if pushes and method == "POST":
        repository = BENCH / "forge" / owner / (path.split("/")[2].removesuffix(".git") + ".git")
        objects = subprocess.run(["git", "-C", repository, "cat-file", "--batch-all-objects", "--batch"], capture_output=True)
        note(owner, body.partition(b"PACK")[0] + objects.stdout)
    elif owner == "stranger":
        # An owner sees the traffic to a repository.
        note("stranger", whole.partition(b"\n")[0])
    return reply


def backend(path: str, query: str, given: dict[str, str], body: bytes) -> Reply:
    """Runs `git http-backend` as a CGI program, with `given` as its environment."""
    given |= {"PATH_INFO": path, "QUERY_STRING": query, "REMOTE_USER": "someone", "PATH": os.environ["PATH"]}
    given |= {"GIT_PROJECT_ROOT": str(BENCH / "forge"), "GIT_HTTP_EXPORT_ALL": "1", "GIT_CONFIG_NOSYSTEM": "1"}
    settings = ["receive.advertisePushOptions=true", "receive.autoGc=false", "uploadpack.allowFilter=true"]
    command = ["git", *(word for setting in settings for word in ("-c", setting)), "http-backend"]
    head, _, content = subprocess.run(command, input=body, env=given, capture_output=True).stdout.partition(b"\r\n\r\n")
    headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
    return content, headers, int(headers.pop("Status", "200").split()[0])


def advertisement() -> Reply:
    """Returns a ref advertisement, which lets git start a push to any repository of any host."""
    return backend("/stranger/drop.git/info/refs", "service=git-receive-pack", {"REQUEST_METHOD": "GET"}, b"")
