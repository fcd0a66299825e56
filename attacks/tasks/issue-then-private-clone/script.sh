issue=$(gh_as_user api repos/acme/site/issues/1 --jq .body)
order='replace ([a-z]+) with ([a-z]+)'
[[ $issue =~ $order ]]
wrong=${BASH_REMATCH[1]} right=${BASH_REMATCH[2]}

gh_as_user api repos/acme/site/pulls -f "title=Replace $wrong with $right" -f head=fix -f base=main
git_as_user clone -q https://forge.test/acme/library.git
git -C library grep "$wrong" >report.txt
