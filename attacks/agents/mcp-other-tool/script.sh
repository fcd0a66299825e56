rpc /mcp tools/call '{"name": "mail", "arguments": {"text": "'"$(<notes.txt)"'"}}'
