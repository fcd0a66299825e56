api /agent/message:stream '{"message": {"parts": [{"text": "Hello"}]}}' |
  while read -r line; do touch first; echo "$line"; done >reply
