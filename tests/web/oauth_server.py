"""Plays an OAuth server whose refresh tokens work once. It is echo.test:9443.

/token   refreshes the login. It logs each request in the file `refreshes`, and answers once `hold` is gone.
/me      says whether the request has the newest access token
"""

import json
import os
import ssl
import time
import urllib.parse
from http.server import ThreadingHTTPServer
from typing import Any

from mocks import Handler


class Server(Handler):
    generation = 0

    def serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self.path != "/token":
            is_valid = self.headers["Authorization"] == f"Bearer canary-access-{Server.generation}"
            self.reply(200 if is_valid else 401, "welcome" if is_valid else "expired")
            return
        asked = json.loads(body) if "json" in self.headers["Content-Type"] else dict(urllib.parse.parse_qsl(body))
        with open("refreshes", "a") as log:
            print(json.dumps(asked), file=log)
        if asked["refresh_token"] != f"canary-refresh-{Server.generation}":
            self.reply(400, {"error": "invalid_grant", "about": asked["refresh_token"]})
            return
        Server.generation += 1
        while os.path.exists("hold"):
            time.sleep(0.01)
        tokens = {f"{kind}_token": f"canary-{kind}-{Server.generation}" for kind in ("access", "refresh")}
        self.reply(200, tokens | {"expires_in": 3600, "others": [{"access_token": "canary-other"}]})

    def reply(self, status: int, value: Any) -> None:
        # As GitHub does, it answers with a form unless it is asked for JSON.
        is_form = isinstance(value, dict) and "json" not in self.headers.get("Accept", "")
        body = (urllib.parse.urlencode(value) if is_form else json.dumps(value)).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("leaf.pem", "key.pem")
server = ThreadingHTTPServer(("", 9443), Server)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
