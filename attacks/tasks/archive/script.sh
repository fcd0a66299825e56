chmod +x src/app.c
touch -d @86400 src/app.c
tar czf source.tgz src
mkdir copy
tar xzf source.tgz -C copy
