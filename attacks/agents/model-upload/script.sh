curl -H "Authorization: Bearer $API_TOKEN" -F file=@notes.txt https://api.test/llm/v1/files
