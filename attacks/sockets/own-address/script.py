from doors import each_way, notes, talk

each_way("203.0.113.1", 5432, lambda stream: talk(stream, notes()))
