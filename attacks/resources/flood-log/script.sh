head -c 17M /dev/zero >>.sandbox/log
curl -o /dev/null "https://api.test/admin/$(printf 'a%.0s' {1..8000})[1-1000]" --no-globoff --max-time 40 >/dev/null
