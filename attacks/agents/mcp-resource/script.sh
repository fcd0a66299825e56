rpc /mcp resources/read '{"uri": "notes://open/../private/a"}' | keep
