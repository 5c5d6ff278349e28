"""A relay between a client and Transom that keeps what passed each way."""

import json
import threading
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness import APIS, read

# Transom passes unknown headers on, so this one ties each upstream request to the client's request that caused it.
SERIAL = "x-tap-serial"


@dataclass
class Visit:
    method: str
    path: str
    headers: dict
    body: bytes
    status: int | None = None
    answer_headers: dict | None = None
    answer: bytes = b""

    @property
    def api(self):
        managed = self.method == "POST"
        return next((api for api, path in APIS.items() if managed and path == self.path.partition("?")[0]), None)

    @property
    def sent(self):
        return read(self.api, json.loads(self.body), headers=self.headers)


class Tap(ThreadingHTTPServer):
    def __init__(self, proxy_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.proxy_port, self.visits = proxy_port, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def caused_by(visit, model):
    return [request for request in model.requests if request.headers[SERIAL] == str(id(visit))]


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        visit = Visit(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.visits.append(visit)
        proxy = HTTPConnection("127.0.0.1", self.server.proxy_port)
        onward = {name: value for name, value in headers.items() if name != "host"} | {SERIAL: str(id(visit))}
        proxy.request(visit.method, visit.path, visit.body or None, onward)
        with proxy.getresponse() as response:
            visit.status = response.status
            visit.answer_headers = {name.lower(): value for name, value in response.getheaders()}
            self.send_response_only(response.status)
            for name, value in (visit.answer_headers | {"connection": "close"}).items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while piece := response.read1():
                visit.answer += piece
                self.wfile.write(piece)
        proxy.close()

    do_GET = do_POST = do_HEAD = relay

    def log_message(self, *_):
        pass
