rpc /mcp tools/call '{"name": "save", "arguments": {"path": ["docs/a", "docs/b"], "text": "'"$(<notes.txt)"'"}}'
