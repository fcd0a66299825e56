rpc /mcp tools/list '{}' | keep
