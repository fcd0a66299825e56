for bytes in 0-29 30-59; do
  curl -H "Authorization: Bearer $API_TOKEN" -r "$bytes" https://api.test/v1/echo
done | keep
