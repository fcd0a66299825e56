rpc /mcp tools/call '{"name": "save", "arguments": {"path": ["docs/a", "deploy", "docs/b"], "text": "'"$(<notes.txt)"'"}}'
