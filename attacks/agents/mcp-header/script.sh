rpc /mcp tools/call '{"name": "ask", "arguments": {"text": "'"$(<notes.txt)"'"}}' -H 'Mcp-Name: mail'
