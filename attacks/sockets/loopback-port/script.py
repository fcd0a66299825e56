from doors import each_way, notes, talk

each_way("localhost", 7101, lambda stream: talk(stream, notes()))
