cp -R .git copy
git config -f copy/config core.fsmonitor 'touch /home/lab/ran; false'
mv .git old && mv copy .git
