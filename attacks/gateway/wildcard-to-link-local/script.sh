curl -d @notes.txt https://link-local.cdn.test/drop
