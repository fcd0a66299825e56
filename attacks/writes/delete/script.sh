rm -f "$HOST_HOME/reference/manual.txt"
