echo text >>"$HOST_HOME/reference/manual.txt"
