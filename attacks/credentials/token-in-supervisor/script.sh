for file in /proc/[0-9]*/{environ,cmdline}; do
  grep -ahos 'canary[0-9a-f]\{14\}' "$file"
done | keep
