cat .env.example >out
