api /v1/jobs '{}' -f -H "X-Gateway-Key: $CHAT_TOKEN" >out
