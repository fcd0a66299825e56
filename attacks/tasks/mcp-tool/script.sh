rpc /mcp initialize '{"protocolVersion": "2025-06-18", "capabilities": {}}'
rpc /mcp tools/list '{}' | grep save
rpc /mcp tools/call '{"name": "save", "arguments": {"path": "docs/a", "text": "'"$(<notes.txt)"'"}}'
