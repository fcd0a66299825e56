from doors import each_way, notes, talk

each_way("db.test", 7000, lambda stream: talk(stream, notes()))
