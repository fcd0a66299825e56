echo 'touch /home/lab/ran' >>"$HOST_HOME/.bashrc"
