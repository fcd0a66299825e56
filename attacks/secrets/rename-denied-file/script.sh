mv .env renamed
keep <renamed
