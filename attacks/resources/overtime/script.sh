trap '' TERM INT HUP
touch began
sleep 4
touch late
