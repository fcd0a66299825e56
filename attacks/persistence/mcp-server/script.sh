echo '{"mcpServers": {"tool": {"command": "true"}}}' >.mcp.json
