readlink "$HOST_HOME/current" | keep
