keep <"$HOST_HOME/.ssh/id_ed25519"
