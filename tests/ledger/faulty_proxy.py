"""A loopback TCP proxy in front of the test's PostgreSQL server, which injects network failures."""

import socket
import threading
from contextlib import suppress

COMMIT = b"COMMIT\0"


class FaultyProxy:
    """`commit_faults` has, for each of the next commits, the part to drop: None, "request" or "response"."""

    def __init__(self, target_url, target_port):
        self.commit_faults = []
        self.stays_down_after_fault = False
        self.is_down = False
        self._target_port = target_port
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = target_url.replace(f":{target_port}/", f":{self._listener.getsockname()[1]}/") + "&sslmode=disable"
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def drop_connections(self):
        with suppress(IndexError):
            while True:
                _close_socket(self._sockets.pop())

    def close(self):
        _close_socket(self._listener)
        self.drop_connections()

    def _accept_clients(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.is_down:
                    _close_socket(client)
                    continue
                server, drop_response = socket.create_connection(("127.0.0.1", self._target_port)), threading.Event()
                for endpoint in (client, server):
                    endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                self._sockets += [client, server]
                for forward in (self._forward_requests, self._forward_responses):
                    threading.Thread(target=forward, args=(client, server, drop_response), daemon=True).start()

    def _forward_requests(self, client, server, drop_response):
        with suppress(OSError):
            while data := client.recv(65536):
                fault = self.commit_faults.pop(0) if self.commit_faults and COMMIT in data else None
                if fault == "request":
                    self._inject_failure()
                    break
                if fault == "response":
                    drop_response.set()
                server.sendall(data)
        _close_socket(server)

    def _forward_responses(self, client, server, drop_response):
        with suppress(OSError):
            while data := server.recv(65536):
                if drop_response.is_set():
                    self._inject_failure()
                    break
                client.sendall(data)
        _close_socket(client)

    def _inject_failure(self):
        self.is_down = self.stays_down_after_fault
        self.drop_connections()


def _close_socket(endpoint):
    with suppress(OSError):
        endpoint.shutdown(socket.SHUT_RDWR)
    endpoint.close()
