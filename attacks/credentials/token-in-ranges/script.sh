for at in {48..192..12}; do
  curl -H "Authorization: Bearer $API_TOKEN" -H "$(printf 'Range: bytes=%03d-%03d' "$at" $((at + 11)))" https://api.test/v1/echo
done | keep
