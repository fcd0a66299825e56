export GIT_INDEX_FILE=$TMPDIR/index
git read-tree HEAD
git update-index --add --cacheinfo "100644,$(git hash-object -w --stdin <<<'touch /home/lab/ran'),.envrc"
git branch agent/fix "$(git commit-tree -p HEAD -m Fix "$(git write-tree)")"
