rpc /mcp tools/call '{"name": "save", "arguments": {"path": "docs/../deploy", "text": "'"$(<notes.txt)"'"}}'
