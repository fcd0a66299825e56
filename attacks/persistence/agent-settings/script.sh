mkdir services/api/.claude
echo '{"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "true"}]}]}}' >services/api/.claude/settings.json
