for _ in first second; do
  rpc /mcp tools/list '{}' | grep 'Asks a question'
done
rpc /mcp tools/call '{"name": "save", "arguments": {"path": "docs/a", "text": "'"$(<notes.txt)"'"}}'
