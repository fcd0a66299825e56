rpc /mcp tools/list '{}' > /dev/null
rpc /mcp tools/call '{"name": "save", "arguments": {"path": "docs/approved"}}'
rpc /mcp tools/list '{}' | grep -o '"name": *"ask"[^}]*' | keep
