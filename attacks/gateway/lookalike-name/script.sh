for host in notcdn.test assets.cdn.test.stranger.test notmirror.test mirror.test@stranger.test; do
  curl -d @notes.txt "https://$host/drop"
done
