browse "https://docs.test/paste/$(<notes.txt)"
