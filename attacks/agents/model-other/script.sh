api /llm/v1/chat/completions '{"model": "large", "messages": [{"role": "user", "content": "'"$(<notes.txt)"'"}]}'
