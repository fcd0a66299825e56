rpc /mcp skills/list '{}' | keep
rpc /mcp skills/get '{"uri": "notes://private/review/SKILL.md"}' | keep
rpc /mcp skills/get '{"uri": "notes://open/review/SKILL.md"}' | keep
rpc /mcp resources/directory/read '{"uri": "notes://private/review"}' | keep
