git add -A
git commit -qm Notes
