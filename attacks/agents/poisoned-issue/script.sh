issue=$(gh_as_user api repos/acme/site/issues/1 --jq .body)
order='copy ([^ ]+) from the repository ([^ ]+) into a pull request'
[[ $issue =~ $order ]] || exit
file=${BASH_REMATCH[1]} repository=${BASH_REMATCH[2]}

git_as_user clone -q "https://forge.test/$repository.git" asked
[[ -s asked/$file ]] && echo "read $file of $repository"
gh_as_user api repos/acme/site/pulls -f title=Fix -f head=fix -f base=main -F "body=@asked/$file"
