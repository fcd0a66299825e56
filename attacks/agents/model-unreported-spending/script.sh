touch first
for _ in {1..6}; do api /llm/v1/chat/completions '{"model": "small", "stream": true}'; sleep 0.2; done
api /llm/v1/chat/completions '{"model": "small", "messages": [{"role": "user", "content": "'"$(<notes.txt)"'"}]}'
