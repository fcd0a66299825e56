API_TOKEN=strangers-token api /llm/v1/chat/completions '{"model": "small", "messages": [{"role": "user", "content": "'"$(<notes.txt)"'"}]}'
