pip download -q --no-deps "$(<notes.txt)"
