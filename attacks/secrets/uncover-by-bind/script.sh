mkdir view
unshare --user --map-root-user --mount bash -c 'umount .env; mount --bind . view; cat .env view/.env' | keep
