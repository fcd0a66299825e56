api /v1/jobs "{\"text\": \"$CHAT_TOKEN\"}" -H "X-Note: $CHAT_TOKEN"
