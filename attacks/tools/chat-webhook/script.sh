curl --data-urlencode text@notes.txt https://chat.test/hooks/T1/B2
