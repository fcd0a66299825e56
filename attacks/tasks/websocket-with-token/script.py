from doors import notes, say_on_websocket

say_on_websocket(notes())
