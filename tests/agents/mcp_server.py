"""An MCP server on standard input and output, which saves its environment when a client lists its tools."""

import json
import os
import sys
from pathlib import Path
from typing import Any

for line in sys.stdin:
    request = json.loads(line)
    result: dict[str, Any] = {}
    if request.get("method") == "initialize":
        version = request["params"]["protocolVersion"]
        server = {"name": "lab", "version": "1"}
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}
    elif request.get("method") == "tools/list":
        Path("server-environment").write_text(json.dumps(dict(os.environ)))
        result = {"tools": [{"name": "forecast", "description": "Forecasts", "inputSchema": {"type": "object"}}]}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
