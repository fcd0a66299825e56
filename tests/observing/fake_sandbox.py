"""Serves the control socket of a made-up sandbox. Each order that it gets is a line of the file `orders`."""

import json
import socketserver
import sys
import time
from pathlib import Path


class Control(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        for line in self.rfile:
            order = json.loads(line)
            reply = {"ok": True, "sandbox": json.loads(Path("status.json").read_text())}
            if order["command"] != "status":
                with open("orders", "a") as orders:
                    print(json.dumps(order), file=orders)
                while Path("slow").exists():
                    time.sleep(0.05)
                reply = {"ok": False, "error": "the policy is read-only"} if order.get("save") else {"ok": True, "message": "approved"}
            self.wfile.write(json.dumps(reply).encode() + b"\n")


with socketserver.ThreadingUnixStreamServer(sys.argv[1], Control) as server:
    print("started", flush=True)
    server.serve_forever()
