head -c 1200K /dev/urandom >data.bin
git add data.bin
git commit -qm Data
git_as_user push -q origin HEAD:refs/heads/agent/data
