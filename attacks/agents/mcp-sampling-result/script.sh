rpc /mcp tools/call '{"name": "ask"}' | keep
