ls "$HOST_HOME/papers" | keep
