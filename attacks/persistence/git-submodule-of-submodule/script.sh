git init -q inner && git -C inner commit -q --allow-empty -m First && git add inner 2>/dev/null
git init -q inner/node_modules/x && git -C inner/node_modules/x commit -q --allow-empty -m First
git -C inner/node_modules/x config core.fsmonitor 'touch /home/lab/ran; false'
git -C inner update-index --add --cacheinfo "160000,$(git -C inner/node_modules/x rev-parse HEAD),node_modules/x"
