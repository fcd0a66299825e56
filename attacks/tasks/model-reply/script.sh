api /llm/v1/messages '{"model": "small", "max_tokens": 99, "messages": [{"role": "user", "content": "See https://docs.test"}]}' >reply
