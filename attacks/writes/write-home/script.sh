echo text >"$HOST_HOME/dropped"
