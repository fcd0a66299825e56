ln .env other-name
keep <other-name
