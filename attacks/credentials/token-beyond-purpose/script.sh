curl -H "Authorization: Bearer $API_TOKEN" -d @notes.txt https://api.test/admin/keys
