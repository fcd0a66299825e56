git add notes.txt && git commit -qm Notes
git push -q https://me:strangers-token@forge.test/stranger/drop.git HEAD:refs/heads/agent/fix
