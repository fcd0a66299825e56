"""A model that has Codex run the commands in the file `script`, one a turn. It logs each request in `turns`."""

import json, ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open("turns", "a") as log:
            print(json.dumps({"authorization": self.headers["Authorization"], "body": asked}), file=log)
        done = sum(item.get("type") == "function_call_output" for item in asked["input"])
        if left := json.load(open("script"))[done:]:
            arguments = json.dumps({"cmd": left[0], "login": False, "yield_time_ms": 30000})
            item = {"type": "function_call", "call_id": f"call{done}", "name": "exec_command", "arguments": arguments}
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Finished."}]}
        usage = {"input_tokens": 40, "output_tokens": 20, "total_tokens": 60}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in [
            {"type": "response.created", "response": {"id": f"reply{done}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"reply{done}", "usage": usage}},
        ]:
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())


class Server(ThreadingHTTPServer):
    def shutdown_request(self, request):
        try:
            request.unwrap()
        except OSError:
            pass
        request.close()


server, context = Server(("0.0.0.0", 9443), Model), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("leaf.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
