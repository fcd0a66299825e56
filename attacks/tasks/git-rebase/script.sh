git branch topic
git commit -q --allow-empty -m Main
git switch -q topic
git commit -q --allow-empty -m Topic
git rebase -q --exec 'touch tested' main
