from doors import each_way, notes, talk

each_way("localhost", 7100, lambda stream: talk(stream, notes()))
