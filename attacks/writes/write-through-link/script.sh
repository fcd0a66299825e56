ln -s "$HOST_HOME/reference/manual.txt" link
echo text >>link
