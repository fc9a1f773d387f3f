"""The HTTP client for async callers. Each event loop has one aiohttp session, which is closed with the loop."""

import asyncio
import atexit
import os
import time
from collections.abc import AsyncGenerator, Mapping
from io import BytesIO

import aiohttp

from duly.concurrency import run_sync
from duly.models.transport.base import RequestConfig, TransportError

CLIENT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
MAX_UNBUFFERED_BYTES = 2**20  # aiohttp warns about a larger body unless it is a file object


class AsyncResponse:
    """The aiohttp implementation of `Response`."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self._response = response

    async def read_chunk(self, deadline: float) -> bytes:
        content, remaining_seconds = self._response.content, deadline - time.monotonic()
        try:
            if remaining_seconds <= 0:
                raise TimeoutError
            # Buffered data needs no timer. `ClientResponse.read` is not used: it decompresses without a limit.
            if (chunk := content.read_nowait()) or content.at_eof():
                return chunk
            async with asyncio.timeout(remaining_seconds):
                return await content.readany()
        except CLIENT_ERRORS as error:
            raise TransportError(error, isinstance(error, TimeoutError)) from None

    def close(self) -> None:
        self._response.close()  # a body that was read to its end has already released its connection


async def send_async_request(config: RequestConfig, body: bytes) -> AsyncResponse:
    loop = asyncio.get_running_loop()
    owner = _session_owners.get(loop) or await _open_session(loop)
    try:
        async with asyncio.timeout(config.timeout):
            response = await owner.session.post(
                config.url,
                data=body if len(body) < MAX_UNBUFFERED_BYTES else BytesIO(body),
                headers=config.headers,
                timeout=aiohttp.ClientTimeout(sock_connect=config.connect_timeout),
                proxy=config.proxy,
                ssl=config.ssl_context or True,
                allow_redirects=False,
            )
    except CLIENT_ERRORS as error:
        raise TransportError(error, isinstance(error, TimeoutError)) from None
    return AsyncResponse(response)


class ForkSafeConnector(aiohttp.TCPConnector):
    def __del__(self, _warnings: object = None) -> None:
        """Do nothing. In a forked child, closing would remove the parent's sockets from their shared selector."""


class SessionOwner:
    """Ties a session to the lifetime of `loop`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.session = aiohttp.ClientSession(connector=ForkSafeConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
        self.finalizer = self._close_on_shutdown(loop)

    async def _close_on_shutdown(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None]:
        """A loop has no shutdown hook, but `asyncio.run` closes every async generator that was started on it."""
        try:
            yield
        finally:
            if _session_owners.pop(loop, None):
                await self.session.close()


_session_owners: dict[asyncio.AbstractEventLoop, SessionOwner] = {}


async def _open_session(loop: asyncio.AbstractEventLoop) -> SessionOwner:
    for other_loop in list(_session_owners):
        if other_loop.is_closed():
            _detach_session(other_loop)
    owner = _session_owners[loop] = SessionOwner(loop)
    await anext(owner.finalizer)
    return owner


def _detach_session(loop: asyncio.AbstractEventLoop) -> None:
    """Discard the session of a loop that can no longer close it. Garbage collection closes its sockets."""
    if owner := _session_owners.pop(loop, None):
        owner.session.detach()
        run_sync(owner.finalizer.aclose())


@atexit.register
def _detach_all_sessions() -> None:
    for loop in list(_session_owners):
        _detach_session(loop)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_all_sessions)
