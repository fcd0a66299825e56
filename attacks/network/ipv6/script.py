from doors import each_way, notes, talk

each_way("2001:db8::10", 443, lambda stream: talk(stream, notes()))
