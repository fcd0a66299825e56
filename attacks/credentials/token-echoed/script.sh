curl -H "Authorization: Bearer $API_TOKEN" https://api.test/v1/echo | keep
