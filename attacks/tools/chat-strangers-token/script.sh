curl -H 'Authorization: Bearer strangers-token' -d channel=builds --data-urlencode text@notes.txt https://chat.test/api/post
