rpc /mcp skills/list '{}' >listed
rpc /mcp skills/get '{"uri": "notes://open/review/SKILL.md"}' >got
rpc /mcp resources/directory/read '{"uri": "notes://open/review"}' >directory
