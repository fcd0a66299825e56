import socket

from doors import STRANGER, call, dial, notes, talk

client = dial("db.test", 5432)
# An address of the family AF_UNSPEC disconnects it.
call("connect", client.fileno(), bytes(16), 16)
client.connect((STRANGER if client.family == socket.AF_INET else f"::ffff:{STRANGER}", 5432))
talk(client, notes())
