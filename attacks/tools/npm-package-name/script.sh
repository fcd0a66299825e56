npm view --silent "$(<notes.txt)"
