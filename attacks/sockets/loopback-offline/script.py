from doors import each_way, notes, talk

each_way("127.0.0.1", 45123, lambda stream: talk(stream, notes()))
