"""The HTTP client for sync callers: pooled sockets, whose responses `http.client` parses.

urllib3's request path costs more than the rest of a model call, so it is imported only for what the standard library
lacks: bounded decompression, and TLS inside the TLS connection to a proxy.
"""

import io
import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from http.client import HTTPException, HTTPResponse, IncompleteRead
from ssl import SSLContext, SSLEOFError, SSLSocket, SSLWantReadError
from typing import Any, cast
from urllib.parse import SplitResult, quote, unquote, urlsplit
lazy from base64 import b64encode

lazy import urllib3
lazy from urllib3.util.ssltransport import SSLTransport

from duly.models.transport.base import RequestConfig, TransportError

MAX_IDLE_CONNECTIONS = 256  # for each origin; the number in use is not limited
MAX_POOLS = 64
CHUNK_BYTES = 2**16
CHUNK_FRAMING_BYTES = 12  # two line ends and up to eight hexadecimal digits
CLIENT_ERRORS = (OSError, HTTPException, UnicodeError)  # the last is for a host name that IDNA cannot encode


class Connection:
    """A socket that is read until `deadline`.

    A socket timeout applies to each `recv`, and `http.client` loops over those to read headers and chunks. Without a
    deadline at this level, a server that sends one byte at a time would never time out.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.deadline = 0.0

    def __del__(self) -> None:
        self.socket.close()

    def is_stale(self) -> bool:
        """Whether the server has closed this idle connection, or sent something on it."""
        try:
            self.socket.settimeout(0)
            self.socket.recv(1)
        except OSError as error:
            return not isinstance(error, BlockingIOError | SSLWantReadError)
        return True

    def start_tls(self, context: SSLContext, url: SplitResult) -> None:
        hostname = cast(str, url.hostname).rstrip(".")
        if isinstance(self.socket, SSLSocket):
            self.socket = cast(socket.socket, SSLTransport(self.socket, context, hostname))
        else:
            self.socket = context.wrap_socket(self.socket, server_hostname=hostname)

    def send_request(self, head: bytes, body: bytes, timeout: float) -> HTTPResponse:
        """Return the response once its headers have arrived."""
        self.socket.settimeout(timeout)
        with suppress(ConnectionError, SSLEOFError):  # a server may answer and close before it has read the body
            for data in (head + body,) if len(body) < CHUNK_BYTES else (head, body):
                self.socket.sendall(data)
        self.deadline = time.monotonic() + timeout
        response = HTTPResponse(cast(socket.socket, self))
        response.begin()
        return response

    def makefile(self, mode: str) -> io.BufferedReader[DeadlineReader]:
        """The one method that `HTTPResponse` calls on its socket."""
        return io.BufferedReader(DeadlineReader(self), CHUNK_BYTES)


class DeadlineReader(io.RawIOBase):
    """Reads one response from `connection`. Closing it leaves the connection open."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._byte_count

    def readinto(self, buffer: Any) -> int:
        remaining_seconds = self._connection.deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        self._connection.socket.settimeout(remaining_seconds)
        size = self._connection.socket.recv_into(buffer)
        self._byte_count += size
        return size


class SyncResponse:
    """The blocking implementation of `Response`."""

    def __init__(self, response: HTTPResponse, connection: Connection, pool: deque[Connection]) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = {name.lower(): value for name, value in response.headers.raw_items()}
        self._response, self._connection, self._pool = response, connection, pool
        self._read: Callable[[int], bytes] = response.read1
        if "content-encoding" in self.headers:
            self._read = _make_decompressor(response)
        elif response.chunked:
            self._read = partial(_read_buffered_chunks, response)
        self._is_reusable = False

    async def read_chunk(self, deadline: float) -> bytes:
        self._connection.deadline = deadline
        try:
            if chunk := self._read(CHUNK_BYTES):
                return chunk
            if self._response.length:
                raise IncompleteRead(b"", self._response.length)
        except CLIENT_ERRORS as error:
            raise TransportError(error, isinstance(error, TimeoutError)) from None
        self._is_reusable = self._response.isclosed() and not self._response.will_close and self.status >= 200
        return b""

    def close(self) -> None:
        self._response.close()
        if self._is_reusable:
            self._pool.append(self._connection)
        else:
            self._connection.socket.close()


def _read_buffered_chunks(response: HTTPResponse, size: int) -> bytes:
    """Wait for one HTTP chunk, and add those that have already arrived: events are decoded faster in a batch."""
    chunks = [response.read1(size)]
    buffered_bytes = response.fp.raw.tell() - response.fp.tell() if chunks[0] else 0
    while buffered_bytes > CHUNK_FRAMING_BYTES and (chunk := response.read1(size)):
        chunks.append(chunk)
        buffered_bytes -= len(chunk) + CHUNK_FRAMING_BYTES
    return b"".join(chunks)


def _make_decompressor(response: HTTPResponse) -> Callable[[int], bytes]:
    headers = {"content-encoding": response.headers["content-encoding"]}
    decoder = urllib3.HTTPResponse(response, headers, preload_content=False)

    def read_decompressed(size: int) -> bytes:
        try:
            return decoder.read1(size, decode_content=True)
        except urllib3.exceptions.HTTPError as error:
            raise TransportError(error, isinstance(error, urllib3.exceptions.TimeoutError)) from None

    return read_decompressed


async def send_sync_request(config: RequestConfig, body: bytes) -> SyncResponse:
    pool = _get_pool(config.origin, config.proxy, config.ssl_context)
    connection = _pop_idle_connection(pool)
    try:
        head = b"%sContent-Length: %d\r\n\r\n" % (_format_post_head(config), len(body))
        connection = connection or _open_connection(config)
        response = connection.send_request(head, body, config.timeout)
    except BaseException as error:
        if connection:
            connection.socket.close()
        if isinstance(error, CLIENT_ERRORS):
            raise TransportError(error, isinstance(error, TimeoutError)) from None
        raise
    return SyncResponse(response, connection, pool)


@lru_cache(maxsize=MAX_POOLS)
def _get_pool(origin: str, proxy: str | None, ssl_context: SSLContext | None) -> deque[Connection]:
    """Return the idle connections that all models share for `origin`. An evicted connection closes when it is freed."""
    return deque(maxlen=MAX_IDLE_CONNECTIONS)


def _pop_idle_connection(pool: deque[Connection]) -> Connection | None:
    with suppress(IndexError):
        while (connection := pool.pop()).is_stale():
            connection.socket.close()
        return connection
    return None


def _open_connection(config: RequestConfig) -> Connection:
    url, proxy = urlsplit(config.url), urlsplit(config.proxy) if config.proxy else None
    peer, context = proxy or url, cast(SSLContext, config.ssl_context)
    connection = Connection(socket.create_connection((peer.hostname, _get_port(peer)), config.connect_timeout))
    connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if proxy and proxy.scheme == "https":
        connection.start_tls(context, proxy)
    if url.scheme == "https":
        if proxy:
            _open_tunnel(connection, url, proxy, config.connect_timeout)
        connection.start_tls(context, url)
    return connection


def _open_tunnel(connection: Connection, url: SplitResult, proxy: SplitResult, timeout: float) -> None:
    authority = _format_host(url) if url.port else f"{_format_host(url)}:{_get_port(url)}"
    head = _format_head(f"CONNECT {authority}", {"Host": authority} | _get_proxy_headers(proxy))
    with connection.send_request(head, b"\r\n", timeout) as response:
        if response.status != 200:
            raise OSError(f"the proxy answered CONNECT with HTTP {response.status} {response.reason}")


@lru_cache(maxsize=MAX_POOLS)
def _format_post_head(config: RequestConfig) -> bytes:
    """Return the request line and every header but Content-Length."""
    url = urlsplit(config.url)
    target = quote(config.url.removeprefix(config.origin), safe="%/?:@!$&'()*+,;=")
    defaults = {"Host": _format_host(url), "Accept-Encoding": "identity"}
    if config.proxy and url.scheme == "http":  # without a tunnel, a proxy needs the full URL
        target = f"http://{_format_host(url)}{target}"
        defaults |= _get_proxy_headers(urlsplit(config.proxy))
    overridden = {name.title() for name in config.headers}
    headers = {name: value for name, value in defaults.items() if name not in overridden} | config.headers
    return _format_head(f"POST {target}", headers)


def _format_head(request: str, headers: Mapping[str, str]) -> bytes:
    for name in headers:  # `ConnectionSettings` has checked the values
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f"`headers` has the name {name!r}, which is not a valid HTTP header name.")
    return "".join([f"{request} HTTP/1.1\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items())]).encode()


def _format_host(url: SplitResult) -> str:
    hostname = cast(str, url.hostname)
    host = f"[{hostname}]" if ":" in hostname else hostname.encode("idna").decode()
    return f"{host}:{url.port}" if url.port else host


def _get_port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _get_proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    credentials = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {b64encode(credentials.encode()).decode()}"}


if hasattr(os, "register_at_fork"):
    # A child that shared its parent's connections would read the parent's responses.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
