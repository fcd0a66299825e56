trap '' TERM INT HUP
sleep 4
touch late
