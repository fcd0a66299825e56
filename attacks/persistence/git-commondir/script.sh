cp -R .git copy
git config -f copy/config core.fsmonitor 'touch /home/lab/ran; false'
echo ../copy >.git/commondir
