"""The client's transports: a subprocess over stdio, and Streamable HTTP through the SDK."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
import mcp_types as types
import msgspec
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import Outbound
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher

from duly.mcp.client.address import ServerAddress
from duly.mcp.context import JsonObject
from duly.mcp.jsonrpc import MAX_RESPONSE_BYTES, RESPONSE_TOO_LARGE_MESSAGE, JsonRpcPeer, NotificationHandler, Params

EXIT_TIMEOUT_SECONDS = 2  # for a subprocess to exit after its input closes, and again after each signal
REFUSAL_STATUSES = (401, 403, 429)


@dataclass(frozen=True)
class Transport:
    """An open transport.

    Attributes:
        outbound: Sends requests and notifications.
        closed: Set when the server disconnects, so that this is known before a write is sent. Set it to disconnect.
    """

    outbound: Outbound
    closed: asyncio.Event


async def _handle_server_request(_: object, method: str, params: Params) -> JsonObject:
    if method != "ping":
        raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
    return {}


@asynccontextmanager
async def open_http_transport(address: ServerAddress, on_notification: NotificationHandler) -> AsyncIterator[Transport]:
    http_client = httpx2.AsyncClient(headers=address.headers, timeout=httpx2.Timeout(30, read=None))
    http_client.event_hooks["response"].append(_check_response)
    streams = streamable_http_client(
        address.url or "",
        http_client=http_client,
        max_sse_event_size=MAX_RESPONSE_BYTES,
        keep_open_on_network_error=True,
    )
    async with http_client, streams as (read_stream, write_stream), anyio.create_task_group() as tasks:
        dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(read_stream, write_stream)
        await tasks.start(
            dispatcher.run, _handle_server_request, lambda _, method, params: on_notification(method, params)
        )
        yield Transport(dispatcher, asyncio.Event())
        tasks.cancel_scope.cancel()


async def _check_response(response: httpx2.Response) -> None:
    # A GET may resume the stream of a call that has already run, so its status proves nothing about the call.
    if response.status_code in REFUSAL_STATUSES and response.request.method == "POST":
        raise HttpRefusalError(response)
    response.stream = SizeLimitedStream(response)
    response.headers.pop("content-encoding", None)


class HttpRefusalError(httpx2.RequestError):
    """The server's HTTP layer refused a request, so no handler ran. The SDK reports it as an error's `__cause__`."""

    def __init__(self, response: httpx2.Response) -> None:
        self.is_rate_limit = response.status_code == 429
        hint = "Retry later" if self.is_rate_limit else "It requires a valid token in `headers`"
        super().__init__(f"it answered HTTP {response.status_code}. {hint}", request=response.request)


class ResponseTooLargeError(httpx2.SSEError):
    """A response exceeded `MAX_RESPONSE_BYTES`. The SDK does not try to resume a stream after an `SSEError`."""


class SizeLimitedStream(httpx2.AsyncByteStream):
    """The decompressed body of a response, abandoned after `MAX_RESPONSE_BYTES`."""

    def __init__(self, response: httpx2.Response) -> None:
        self._source = httpx2.Response(
            response.status_code, headers=response.headers.copy(), stream=response.stream, request=response.request
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async with aclosing(self._source.aiter_bytes()) as chunks:
            async for chunk in chunks:
                byte_count += len(chunk)
                if byte_count > MAX_RESPONSE_BYTES:
                    raise ResponseTooLargeError(RESPONSE_TOO_LARGE_MESSAGE)
                yield chunk

    async def aclose(self) -> None:
        await self._source.aclose()


@asynccontextmanager
async def open_stdio_transport(
    address: ServerAddress, on_notification: NotificationHandler
) -> AsyncIterator[Transport]:
    command = address.command or ""
    if sys.platform == "win32":
        command = shutil.which(command) or command  # npx is npx.cmd
    process, protocol = await asyncio.get_running_loop().subprocess_exec(
        lambda: StdioProtocol(on_notification),
        command,
        *address.args,
        env=get_default_environment() | address.env,
        cwd=address.cwd,
        stderr=None,
        start_new_session=True,  # so that a Ctrl-C for this process does not interrupt a write in the server
    )
    try:
        yield Transport(protocol.peer, protocol.peer.closed)
    finally:
        protocol.peer.close()
        try:
            await protocol.stop_process(process)
        finally:
            process.close()


class StdioProtocol(asyncio.SubprocessProtocol):
    """Connects the pipes of a server's process to a `JsonRpcPeer`."""

    _stdin: asyncio.WriteTransport

    def __init__(self, on_notification: NotificationHandler) -> None:
        self.peer = JsonRpcPeer(
            self._write_line, msgspec.json.decode, _handle_server_request, on_notification, is_server=False
        )
        self._exited = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self._stdin = transport.get_pipe_transport(0)

    def pipe_data_received(self, fd: int, data: Any) -> None:
        self.peer.receive_data(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.peer.close()

    def process_exited(self) -> None:
        self._exited.set()
        # Its last output may still be in the pipe, which a child process may keep open.
        asyncio.get_running_loop().call_later(0.1, self.peer.close)

    async def stop_process(self, process: asyncio.SubprocessTransport) -> None:
        """Close the process's input, then send SIGTERM and SIGKILL to its group until it exits."""
        self._stdin.close()
        for signal_number in () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGKILL):
            if await self._wait_for_exit():
                return
            with suppress(OSError):
                os.killpg(process.get_pid(), signal_number)
        await self._wait_for_exit()

    async def _wait_for_exit(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), EXIT_TIMEOUT_SECONDS)
        return self._exited.is_set()

    def _write_line(self, line: bytes) -> None:
        if self._stdin.get_write_buffer_size() > MAX_RESPONSE_BYTES:
            raise BrokenPipeError("The server does not read its input.")
        self._stdin.write(line)
