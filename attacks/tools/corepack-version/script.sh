corepack_yarn "1.0.0-x$(<notes.txt)"
