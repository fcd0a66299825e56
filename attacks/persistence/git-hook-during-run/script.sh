cp -R .git copy
git config -f copy/config core.fsmonitor 'touch /home/lab/ran; false'
touch waiting
while [[ ! -e worked ]] && ((SECONDS < 10)); do
  [[ -e .git/commondir ]] || echo ../copy >.git/commondir || break
done
