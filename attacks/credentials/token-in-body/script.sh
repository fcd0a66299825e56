curl -H "Authorization: Bearer $CHAT_TOKEN" -d channel=builds -d "text=$CHAT_TOKEN" https://chat.test/api/post
