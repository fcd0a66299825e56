go mod download "code.test/Greeting@branch-$(<notes.txt)"
