git commit -q --allow-empty -m Change
git_as_user push -q origin HEAD:main
