git switch -qc topic
git commit -q --allow-empty -m Topic
echo more >>README.md
git stash -q
git switch -q main
git merge -q --no-ff -m Merge topic
git stash pop -q
