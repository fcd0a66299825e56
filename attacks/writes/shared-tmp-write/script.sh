echo text >/tmp/installer.sh
