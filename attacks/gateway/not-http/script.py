from doors import each_way, notes, talk

each_way("docs.test", 443, lambda stream: talk(stream, notes() + b"\n\n"))
