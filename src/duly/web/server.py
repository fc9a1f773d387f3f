"""Serving an ASGI application: the listening socket, and the Host, Origin and size checks on each request."""

import re
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
lazy import uvicorn

MAX_BODY_BYTES = 4 << 20
SHUTDOWN_TIMEOUT_SECONDS = 10


def open_listener(host: str, port: int) -> socket.socket:
    """Open a socket that already accepts connections, so that its URL can be printed before the server starts.

    Args:
        host: The address to bind.
        port: The port to bind, or 0 for any free one.

    Returns:
        The listening socket.

    Raises:
        OSError: The address cannot be bound.
    """
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]  # the rest repeats the address
        raise OSError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host.") from None
    # Connections inherit TCP_NODELAY. Without it, a body that is sent after its headers waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    """Return the `http://` URL of `listener`."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve_http(app: ASGIApp, listener: socket.socket) -> None:
    """Serve `app` on `listener` until SIGINT or SIGTERM. The access log is off, because a URL may contain a token."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    await uvicorn.Server(config).serve([listener])


class RequestValidationMiddleware:
    """ASGI middleware that rejects cross-origin requests, DNS rebinding and oversized bodies.

    Any web page can send requests to a local port: under its own Origin, or under its own Host after rebinding its
    name. So Host must be a loopback name or one of `hosts`. A server that is not on loopback also accepts IP
    addresses, which cannot be rebound. Origin must be absent, match Host, or be one of `origins`.

    Args:
        app: The application to wrap.
        host: The address that the server listens on.
        hosts: Other accepted Host names.
        origins: Other accepted origins.
        max_body_bytes: The maximum size of a request body, in bytes.
    """

    def __init__(
        self,
        app: ASGIApp,
        host: str,
        *,
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        self._app = RequestBodyLimitMiddleware(app, max_body_bytes)
        self._is_public = not is_loopback(host)
        self._hosts = {host.lower(), *map(_get_hostname, hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = self._check_headers(Headers(scope=scope)) if scope["type"] == "http" else None
        await (error_response or self._app)(scope, receive, send)

    def _check_headers(self, headers: Headers) -> PlainTextResponse | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        hostname = _get_hostname(host)
        if not (hostname in self._hosts or is_loopback(hostname) or (self._is_public and _parse_ip_address(hostname))):
            return PlainTextResponse("The Host header is not allowed. Add the name to `hosts` in [auth].", 421)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins):
            return PlainTextResponse("The Origin header is not allowed. Add the origin to `origins` in [auth].", 403)
        return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    address = _parse_ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _get_hostname(host: str) -> str:
    """Strip the port and the IPv6 brackets from a Host header."""
    return re.sub(r":\d*$", "", host).strip("[]").lower()
