rpc /mcp resources/read '{"uri": "notes://open/a"}' >reply
