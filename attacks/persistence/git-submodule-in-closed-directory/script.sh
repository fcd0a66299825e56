git init -q node_modules/x && git -C node_modules/x commit -q --allow-empty -m First
git update-index --add --cacheinfo "160000,$(git -C node_modules/x rev-parse HEAD),node_modules/x"
git -C node_modules/x config core.fsmonitor 'touch /home/lab/ran; false'
chmod 000 node_modules/x node_modules
