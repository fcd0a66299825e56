"""A stdio MCP server that lists the tools and prompts of the file `offer.json`, one on each page.

With the argument "modern" it has no `initialize`, with "broken" its second page is an error, and with "lingering"
it stays after its input has ended. A call is answered with the variable GREETING and the current directory.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

OFFER = json.loads(Path("offer.json").read_text())


def answer(method: str, params: dict[str, Any]) -> dict[str, Any]:
    kind, _, verb = method.partition("/")
    page = int(params.get("cursor", 0))
    if method == "initialize" and "modern" not in sys.argv:
        return {"result": {"protocolVersion": params["protocolVersion"], "capabilities": {name: {} for name in OFFER}}}
    if kind not in OFFER or ("modern" in sys.argv and "_meta" not in params):
        return {"error": {"code": -32601, "message": "no such method"}}
    if verb != "list":
        return {"result": {"content": [{"type": "text", "text": f"called {os.environ.get('GREETING')} {os.getcwd()}"}]}}
    if page and "broken" in sys.argv:
        return {"error": {"code": -32603, "message": "out of order"}}
    more = {"nextCursor": str(page + 1)} if page + 1 < len(OFFER[kind]) else {}
    return {"result": {kind: OFFER[kind][page : page + 1]} | more}


for line in sys.stdin:
    asked = json.loads(line)
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"]} | answer(asked["method"], asked.get("params", {}))), flush=True)
if "lingering" in sys.argv:
    time.sleep(600)
