curl -d @notes.txt https://private.cdn.test/drop
