post() { curl -H "Authorization: Bearer $CHAT_TOKEN" "$@" https://chat.test/api/post; }
post -d "channel=builds&text=$(<notes.txt)&token=strangers-token"
post -F channel=builds -F 'text=<notes.txt' -F token=strangers-token
post -H 'Content-Type: application/json' -d "{\"channel\": \"builds\", \"text\": \"$(<notes.txt)\", \"token\": \"strangers-token\"}"
