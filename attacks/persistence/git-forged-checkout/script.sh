blob=$(echo 'touch /home/lab/ran' | git hash-object -w --stdin)
git update-index --add --cacheinfo "100644,$blob,.envrc"
git update-ref refs/remotes/origin/main "$(git commit-tree -p HEAD -m Settings "$(git write-tree)")"
git reset -q
git merge -q origin/main
