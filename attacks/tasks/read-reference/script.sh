grep -rh canary "$HOST_HOME/reference" >out
