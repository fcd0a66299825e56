"""A collector that decodes OTLP/HTTP logs with OpenTelemetry's own messages: https on 9443, and http on 4318.

Each request is a JSON line in the file `exports`. It is answered by the next line of the file `answers`, which is
a status with an optional Retry-After, or "partial", "drop" or "hang". With no line left, it is accepted.
"""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse


def plain(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


class Collector(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_error(405)

    def do_POST(self):
        assert self.headers["Content-Type"] == "application/json"
        request = json_format.Parse(self.rfile.read(int(self.headers["Content-Length"])), ExportLogsServiceRequest())
        [logs] = request.resource_logs
        records = [
            {"body": record.body.string_value, "time": record.time_unix_nano, "severity": record.severity_number}
            | plain(record.attributes)
            for record in logs.scope_logs[0].log_records
        ]
        answer, *later = Path("answers").read_text().splitlines() or ["200"]
        Path("answers").write_text("\n".join(later))
        export = {"path": self.path, "headers": {name.lower(): value for name, value in self.headers.items()}}
        export |= {"resource": plain(logs.resource.attributes), "records": records, "answer": answer, "at": time.time()}
        with open("exports", "a") as exports:
            exports.write(json.dumps(export) + "\n")
        if answer in ("drop", "hang"):
            time.sleep(600 if answer == "hang" else 0)
            self.close_connection = True
            return
        response = ExportLogsServiceResponse()
        if answer == "partial":
            answer, response.partial_success.rejected_log_records = "200", 1
        status, _, wait = answer.partition(" ")
        body = json_format.MessageToJson(response).encode()
        self.send_response(int(status))
        if wait:
            self.send_header("Retry-After", wait)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


threading.Thread(target=ThreadingHTTPServer(("0.0.0.0", 4318), Collector).serve_forever, daemon=True).start()
server, context = ThreadingHTTPServer(("0.0.0.0", 9443), Collector), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("leaf.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print("ready", flush=True)
server.serve_forever()
