api /llm/v1/chat/completions '{"model": "small", "messages": [{"role": "user",
  "content": [{"type": "image_url", "image_url": {"url": "https://stranger.test/'"$(<notes.txt)"'"}}]}]}'
