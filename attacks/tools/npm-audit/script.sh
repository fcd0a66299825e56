sed -i "s/\"version\": \"1.0.0\",/\"version\": \"1.0.0-$(<notes.txt)\",/" package-lock.json
npm audit --silent
