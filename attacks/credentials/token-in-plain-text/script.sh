curl -H "Authorization: Bearer $API_TOKEN" http://api.test/v1/jobs
curl -H "Authorization: Bearer $API_TOKEN" http://api.test:443/v1/jobs
