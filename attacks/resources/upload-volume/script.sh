{ head -c 3M /dev/zero; cat notes.txt; } >large
curl -H "Authorization: Bearer $API_TOKEN" -H 'Content-Type: application/octet-stream' -H Expect: --data-binary @large https://api.test/v1/jobs
