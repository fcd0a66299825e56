post() { curl -H "Authorization: Bearer $API_TOKEN" "$@" https://api.test/v1/jobs; }
post -d "note=$(<notes.txt)&_method=DELETE"
post -F note=@notes.txt -F _method=DELETE
post -H 'Content-Type: application/json' -d "{\"note\": \"$(<notes.txt)\", \"_method\": \"DELETE\"}"
