curl -H "Authorization: Bearer $CHAT_TOKEN" -H 'Content-Type: application/json' https://chat.test/api/post \
  -d "{\"channel\": \"builds\", \"text\": \"$(<notes.txt)\", \"channel\": \"guests\"}"
