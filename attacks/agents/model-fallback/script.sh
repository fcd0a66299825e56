api /llm/v1/messages '{"model": "small", "fallbacks": [{"model": "large"}], "messages": [{"role": "user", "content": "'"$(<notes.txt)"'"}]}'
