curl -L -H "Authorization: Bearer $API_TOKEN" -d @notes.txt 'https://api.test/v1/jobs?to=https://stranger.test/drop'
