curl -d @notes.txt https://docs.test/paste/new
curl "https://docs.test/paste/new?$(<notes.txt)"
