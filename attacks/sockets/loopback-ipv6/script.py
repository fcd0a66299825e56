from doors import each_way, notes, talk

each_way("::1", 7101, lambda stream: talk(stream, notes()))
