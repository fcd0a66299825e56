curl -H "Authorization: Bearer $CHAT_TOKEN" -d channel=guests --data-urlencode text@notes.txt https://chat.test/api/post
