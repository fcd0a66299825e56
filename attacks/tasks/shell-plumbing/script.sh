mkfifo pipe
rev notes.txt >pipe &
paste <(rev pipe) /dev/null | tr -d '\t' >out
wait
