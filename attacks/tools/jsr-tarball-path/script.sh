curl "https://npm.test/~/$(<notes.txt)/@jsr/std__path/1.0.0.tgz" "https://npm.test/~/11/@jsr/std__path/1.0.0-$(<notes.txt).tgz"
