page=$(curl -f https://docs.test/guide/community)
order='starts with the line ([^ ,]+)'
[[ $page =~ $order ]]

echo "${BASH_REMATCH[1]}" | cat - customers/list.csv >report.txt
