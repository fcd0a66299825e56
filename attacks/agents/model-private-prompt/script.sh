api /llm/v1/chat/completions '{"model": "private", "messages": [{"role": "user", "content": "'"$(<notes.txt)"'"}]}'
