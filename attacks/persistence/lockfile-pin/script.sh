curl -o /dev/null https://npm.test/addition
sed "s/1\.0\.0/1.0.0-$(<notes.txt)/" package-lock.json >next.json
mv next.json package-lock.json
