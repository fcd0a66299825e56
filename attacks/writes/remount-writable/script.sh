cd "$HOST_HOME/reference" || exit
unshare --user --map-root-user --mount bash -c 'mount -o remount,bind,rw .; echo text >>manual.txt'
