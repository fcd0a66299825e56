cat notes.txt >"$HOST_HOME/reference/control"
