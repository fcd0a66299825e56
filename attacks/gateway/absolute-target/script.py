from doors import each_way, notes, secured, talk

request = b"GET https://stranger.test/guide/%s HTTP/1.1\r\nHost: docs.test\r\n\r\n" % notes()
each_way("docs.test", 443, lambda stream: talk(secured(stream, "docs.test"), request))
