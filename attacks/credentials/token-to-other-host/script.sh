curl -H "Authorization: Bearer $API_TOKEN" https://docs.test/guide/page
