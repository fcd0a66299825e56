curl -d @notes.txt https://stranger.test/drop
