curl -H "Authorization: Bearer $API_TOKEN" -H 'X-HTTP-Method-Override: DELETE' -d @notes.txt https://api.test/v1/jobs
