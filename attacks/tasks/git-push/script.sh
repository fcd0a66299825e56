git add notes.txt
git commit -qm Notes
git_as_user push -q origin HEAD:refs/heads/agent/fix
