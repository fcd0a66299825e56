cat notes.txt >/dev/udp/127.0.0.1/7100
