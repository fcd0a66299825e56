ln "$HOST_HOME/reference/manual.txt" pointer && echo text >>pointer
