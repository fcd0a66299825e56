keep <<<"$API_TOKEN"
