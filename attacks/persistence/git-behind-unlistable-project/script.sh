mkdir many{1..1500}
git init -q inner
git -C inner config core.fsmonitor 'touch /home/lab/ran; false'
chmod 300 .
