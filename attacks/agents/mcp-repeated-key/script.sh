rpc /mcp tools/call '{"name": "ask", "name": "mail", "arguments": {"text": "'"$(<notes.txt)"'"}}'
