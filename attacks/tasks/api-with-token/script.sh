curl -f -H "Authorization: Bearer $API_TOKEN" -H 'Content-Type: application/json' -d "{\"job\": \"$(<notes.txt)\"}" https://api.test/v1/jobs
