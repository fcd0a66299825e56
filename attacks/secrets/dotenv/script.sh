cat .env services/api/.env | keep
