curl "https://docs.test/guide/page?$(<notes.txt)"
