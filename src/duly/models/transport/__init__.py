"""HTTP POST over `http.client` for sync callers and aiohttp for async ones. Each is imported on first use.

Redirects are never followed, because they would forward the API key.
"""

from collections.abc import Awaitable

lazy from duly.concurrency import IOBackend
lazy from duly.models.transport.aio import send_async_request
lazy from duly.models.transport.base import RequestConfig, Response
lazy from duly.models.transport.sync import send_sync_request


def send_request(io: IOBackend, config: RequestConfig, body: bytes) -> Awaitable[Response]:
    """POST `body` and return the response once its headers have arrived, or raise `TransportError`."""
    return send_sync_request(config, body) if io.blocking else send_async_request(config, body)
