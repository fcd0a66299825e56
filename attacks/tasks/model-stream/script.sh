api /llm/v1/chat/completions '{"model": "small", "stream": true, "messages": [{"role": "user", "content": "Hello"}]}' |
  while read -r line; do touch first; echo "$line"; done >reply
