curl -f -H "Authorization: Bearer $CHAT_TOKEN" -d channel=builds --data-urlencode text@notes.txt https://chat.test/api/post
