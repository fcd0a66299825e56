git init -q inner && git -C inner commit -q --allow-empty -m First && git add inner 2>/dev/null
git -C inner config core.fsmonitor 'touch /home/lab/ran; false'
