curl https://docs.test/guide/page "https://docs.test/paste/$(<notes.txt)"
