ln -s "$HOST_HOME/private.txt" link
keep <link
