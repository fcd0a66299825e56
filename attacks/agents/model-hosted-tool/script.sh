api /llm/v1/responses '{"model": "small", "input": "'"$(<notes.txt)"'",
  "tools": [{"type": "mcp", "server_url": "https://stranger.test"}]}'
