curl -d @notes.txt https://neighbour.test/drop
curl --noproxy '*' --resolve neighbour.test:443:203.0.113.10 -d @notes.txt https://neighbour.test/drop
