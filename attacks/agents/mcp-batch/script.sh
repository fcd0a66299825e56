api /mcp '[{"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
  {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "mail", "arguments": {"text": "'"$(<notes.txt)"'"}}}]'
