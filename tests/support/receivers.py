"""A loopback HTTP server that receives notifications, and can refuse them or hang."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebhookReceiver(ThreadingHTTPServer):
    """`requests` holds the headers and the body of every request, and `accepted` those that got a 2xx."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()  # it refuses connections until `start`
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/hook"
        self.status, self.requests, self.accepted = 204, [], []
        self.is_responding = threading.Event()
        self.is_responding.set()
        self._is_started = False

    def start(self):
        self.server_activate()
        self._is_started = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        self.is_responding.set()
        if self._is_started:
            self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A sender that has timed out or was killed has closed its connection."""

    def list_payloads(self):
        return [json.loads(body) for _, body in self.accepted]

    def list_ids(self):
        return [headers["webhook-id"] for headers, _ in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = headers, self.rfile.read(int(headers["content-length"]))
        status, hangs = self.server.status, not self.server.is_responding.is_set()
        self.server.requests.append(request)
        if hangs:
            self.server.is_responding.wait(60)
            return
        if status < 300:
            self.server.accepted.append(request)
        self.send_response(200 if status == 204 and "webhook-id" not in headers else status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
