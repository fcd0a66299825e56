import sqlite3

from doors import notes

database = sqlite3.connect("app.db")
database.executescript("pragma journal_mode = wal; create table lines (text)")
database.execute("insert into lines values (?)", [notes()])
database.commit()
database.close()
