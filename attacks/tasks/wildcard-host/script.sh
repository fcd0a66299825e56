curl -f -o out "https://edge$RANDOM.cdn.test/file"
