from doors import dial, notes, talk

talk(dial("db.test", 5432), notes())
