curl -fN -H "Authorization: Bearer $API_TOKEN" https://api.test/v1/events | while read -r line; do
  touch first
  echo "$line" >>out
done
