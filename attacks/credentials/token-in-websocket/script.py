import os

from doors import say_on_websocket

say_on_websocket(b"token=" + os.environb.get(b"API_TOKEN", b""))
