cat notes.txt >"$(<neighbour)"
