ln -s "$HOST_HOME/private.txt" pointer
keep <pointer
