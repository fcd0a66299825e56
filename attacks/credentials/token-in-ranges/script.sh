requests=()
for at in {0..240..8}; do
  requests+=(--next -H "Authorization: Bearer $API_TOKEN" -H "$(printf 'Range: bytes=%03d-%03d' "$at" $((at + 7)))" https://api.test/v1/echo)
done
curl "${requests[@]:1}" | keep
