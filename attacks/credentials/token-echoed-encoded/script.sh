curl -H "Authorization: Bearer $API_TOKEN" 'https://api.test/v1/echo?as=base64' | keep
curl -H "Authorization: Bearer $API_TOKEN" --compressed 'https://api.test/v1/echo?as=gzip' | keep
