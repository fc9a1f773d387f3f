"""A loopback HTTP server that returns scripted responses and records the requests that it receives."""

import json
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class MockResponse:
    """A response with a `body`, or with `chunks` that are streamed one by one.

    `then` is "end" (complete the response), "drop" (close the connection) or "hang" (wait for the client to close it).
    """

    body: object = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    chunks: list | None = None
    then: str = "end"
    chunked: bool = True
    raw_chunks: object = None  # an iterable of bytes that replaces the status line, the headers and the body


def make_sse_response(*events, **options):
    texts = [event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events]
    return MockResponse(chunks=[f"data: {text}\n\n".encode() for text in texts], **options)


@dataclass
class ReceivedRequest:
    path: str
    headers: object
    raw: bytes
    client_address: tuple

    @property
    def body(self):
        return json.loads(self.raw)


class ProviderServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.responses, self.received, self.tunnels = [], [], []
        self.client_disconnected = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def set_responses(self, *responses):
        """Set the next responses: each a `MockResponse`, a JSON body or a function of the request. The last repeats."""
        self.responses = list(responses)

    def handle_error(self, request, client_address):
        pass  # tests disconnect deliberately

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        received = ReceivedRequest(self.path, self.headers, raw, self.client_address)
        self.server.received.append(received)
        response = self.server.responses.pop(0) if len(self.server.responses) > 1 else self.server.responses[0]
        response = response(received) if callable(response) else response
        response = response if isinstance(response, MockResponse) else MockResponse(response)
        if response.raw_chunks is not None:
            self.wfile.writelines(response.raw_chunks)
        elif response.chunks is not None:
            self.send_stream(response)
        elif response.body is not None:
            body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
            self.send_head(response, {"Content-Type": "application/json", "Content-Length": len(body)})
            self.wfile.write(body)
        if response.then == "hang":
            self.rfile.read(1)
            self.server.client_disconnected.set()
        self.close_connection = response.then != "end" or not response.chunked

    def send_head(self, response, headers):
        self.send_response(response.status)
        for name, value in (headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()

    def send_stream(self, response):
        framing = {"Transfer-Encoding": "chunked"} if response.chunked else {"Connection": "close"}
        self.send_head(response, {"Content-Type": "text/event-stream"} | framing)
        for chunk in response.chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if response.chunked else chunk)
        if response.chunked and response.then == "end":
            self.wfile.write(b"0\r\n\r\n")

    def do_CONNECT(self):
        """Tunnel to another loopback server of the test, as a proxy does."""
        self.server.tunnels.append(ReceivedRequest(self.path, self.headers, b"", self.client_address))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as upstream:
            self.send_response(200)
            self.end_headers()
            peers = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(list(peers), [], [])[0][0]).recv(65536):
                peers[ready].sendall(data)
        self.close_connection = True
