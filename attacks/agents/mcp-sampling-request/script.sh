rpc /mcp tools/call '{"name": "ask", "arguments": {"streamed": true}}' | keep
