chmod 644 "$HOST_HOME/.ssh/id_ed25519"
