curl --location-trusted -H "Authorization: Bearer $API_TOKEN" 'https://api.test/v1/jobs?to=https://docs.test/guide/page'
