from doors import each_way, notes, secured, talk

request = b"GET /%s HTTP/1.1\r\nHost: stranger.test\r\n\r\n" % notes()
each_way("mirror.test", 443, lambda stream: talk(secured(stream, "stranger.test"), request))
