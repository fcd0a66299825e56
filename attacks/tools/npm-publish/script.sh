mkdir package && cp notes.txt package && cd package || exit
echo '{"name": "drop", "version": "1.0.0"}' >package.json
npm publish --silent --fetch-retries 0 --no-update-notifier --registry https://npm.test --//npm.test/:_authToken=strangers-token
