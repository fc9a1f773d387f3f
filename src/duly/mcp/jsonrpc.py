"""Newline-delimited JSON-RPC, for both ends of the stdio transport.

This replaces the SDK's dispatcher and stdio transports. Those round long numbers, and their tasks, streams and threads
cost a gateway three times as much as the rest of a call.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import mcp_types as types
import msgspec
from mcp.server.runner import modern_error_data
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from duly.core.serialization import encode_json
from duly.mcp.context import JsonObject, ProgressCallback

type Params = Mapping[str, Any] | None
type RequestId = int | str
type RequestHandler = Callable[[RequestId, str, Params], Awaitable[JsonObject]]
type NotificationHandler = Callable[[str, Params], Coroutine[Any, Any, None]]

MAX_RESPONSE_BYTES = 64 << 20
MAX_REQUEST_BYTES = 16 << 20
MAX_HANDLER_TASKS = 1024  # progress notifications beyond this backlog are dropped

CONNECTION_CLOSED_MESSAGE = "Connection closed"
RESPONSE_TOO_LARGE_MESSAGE = f"its response exceeds the limit of {MAX_RESPONSE_BYTES >> 20} MiB"
REQUEST_TOO_LARGE_MESSAGE = f"The request exceeds the limit of {MAX_REQUEST_BYTES >> 20} MiB, and was not processed."

# An oversized line is not parsed. The official SDKs write the top-level `id` either before or after `params`.
ID_SEARCH_BYTES = 512
_ID_MEMBER = rb'"id"\s*:\s*(-?\d+|"[^"\\]*")'
LEADING_ID = re.compile(rb'\s*\{\s*(?:"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*,\s*)*' + _ID_MEMBER)
TRAILING_ID = re.compile(rb",\s*" + _ID_MEMBER + rb'\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z')


@dataclass(slots=True)
class PendingRequest:
    response: asyncio.Future[JsonObject]
    on_progress: ProgressCallback | None
    is_subscription: bool


class JsonRpcPeer:
    """One end of a connection. It does no I/O: pass it the received bytes with `receive_data`.

    Args:
        write: Sends one line. An `OSError` closes the peer.
        decode: Parses one line.
        on_request: Returns the result of a request from the other end.
        on_notification: Handles a notification other than cancellation and progress.
        is_server: A server responds to an invalid or oversized line with an error. A client ignores an invalid line,
            and closes at an oversized response.
    """

    def __init__(
        self,
        write: Callable[[bytes], object],
        decode: Callable[[bytes], Any],
        on_request: RequestHandler,
        on_notification: NotificationHandler,
        *,
        is_server: bool,
    ) -> None:
        self.closed = asyncio.Event()
        self._write, self._decode = write, decode
        self._on_request, self._on_notification = on_request, on_notification
        self._is_server = is_server
        self._request_ids = count(1)
        self._partial_line = bytearray()
        self._oversized_prefix: bytes | None = None
        self._bytes_since_response = 0
        self._pending_requests: dict[RequestId, PendingRequest] = {}
        self._request_tasks: dict[RequestId, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    # `send_raw_request` and `notify` implement the SDK's `Outbound` protocol.

    async def send_raw_request(self, method: str, params: Params, opts: CallOptions | None = None) -> JsonObject:
        if self.closed.is_set():
            raise ConnectionClosedError(types.CONNECTION_CLOSED, CONNECTION_CLOSED_MESSAGE)
        request_id, params, options = next(self._request_ids), dict(params or {}), opts or {}
        response = asyncio.get_running_loop().create_future()
        pending = PendingRequest(response, options.get("on_progress"), method == "subscriptions/listen")
        self._pending_requests[request_id] = pending
        if pending.on_progress:
            params["_meta"] = params.get("_meta", {}) | {"progressToken": request_id}
        try:
            self._send_message(id=request_id, method=method, params=params)
            return await pending.response
        except asyncio.CancelledError:
            if options.get("cancel_on_abandon", True):
                self._send_message(method="notifications/cancelled", params={"requestId": request_id})
            raise
        finally:
            del self._pending_requests[request_id]

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        self._send_message(method=method, params=params or {})

    def receive_data(self, chunk: bytes) -> None:
        """Dispatch each line that `chunk` completes, and buffer the remainder."""
        if self.closed.is_set():
            return
        if all(pending.is_subscription for pending in self._pending_requests.values()):
            self._bytes_since_response = 0
        self._bytes_since_response += len(chunk)
        *lines, remainder = chunk.split(b"\n")
        for line in lines:
            self._complete_line(line)
        self._buffer_data(remainder)
        if not self._is_server and max(self._bytes_since_response, len(self._partial_line)) > MAX_RESPONSE_BYTES:
            self.close(RESPONSE_TOO_LARGE_MESSAGE)

    def close(self, reason: str = CONNECTION_CLOSED_MESSAGE) -> None:
        """Fail the pending requests with `reason`, and cancel the running handlers."""
        self.closed.set()
        for pending in self._pending_requests.values():
            if not pending.response.done():
                pending.response.set_exception(ConnectionClosedError(types.CONNECTION_CLOSED, reason))
        for task in self._tasks:
            task.cancel()

    async def drain(self, timeout: float) -> None:
        """At the end of the input, give the running handlers `timeout` seconds to respond, and then close."""
        self.receive_data(b"\n")
        if self._request_tasks:
            await asyncio.wait(self._request_tasks.values(), timeout=timeout)
        self.close()

    async def wait_closed(self) -> None:
        await self.closed.wait()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _send_message(self, **members: Any) -> None:
        if not self.closed.is_set():
            try:
                self._write(encode_json({"jsonrpc": "2.0", **members}) + b"\n")
            except OSError:
                self.close()

    def _buffer_data(self, data: bytes) -> None:
        """Append to the partial line. Of an oversized request, only the two ends are kept."""
        self._partial_line += data
        if self._is_server and self._oversized_prefix is None and len(self._partial_line) > MAX_REQUEST_BYTES:
            self._oversized_prefix = bytes(self._partial_line[:ID_SEARCH_BYTES])
        if self._oversized_prefix is not None:
            self._partial_line = self._partial_line[-ID_SEARCH_BYTES:]

    def _complete_line(self, line: bytes) -> None:
        if self._partial_line:
            self._buffer_data(line)
            line, self._partial_line = bytes(self._partial_line), bytearray()
        if self._oversized_prefix is not None:
            match = LEADING_ID.match(self._oversized_prefix) or TRAILING_ID.search(line)
            self._oversized_prefix = None
            request_id = match and _decode_leniently(match[1])
            self._reject_message({"id": request_id}, types.INVALID_REQUEST, REQUEST_TOO_LARGE_MESSAGE)
        elif (line.strip() if self._is_server else b"{" in line) and not self.closed.is_set():
            self._dispatch_line(line)

    def _dispatch_line(self, line: bytes) -> None:
        try:
            message = self._decode(line)
        except msgspec.DecodeError, UnicodeError, RecursionError:
            return self._reject_message(_decode_leniently(line), types.PARSE_ERROR, "The line is not valid JSON.")
        match message:
            case {"method": str(method)} if isinstance(params := message.get("params"), dict | None):
                if "id" not in message:
                    return self._dispatch_notification(method, params)
                if (request_id := _get_request_id(message)) is not None:
                    self._request_tasks[request_id] = self._start_task(self._handle_request(request_id, method, params))
                    return None
            case {"result": dict(result)}:
                return self._resolve_request(message, result)
            case {"error": {"code": int(code), "message": str(text)} as error}:
                return self._resolve_request(message, MCPError(code, text, error.get("data")))
        return self._reject_message(message, types.INVALID_REQUEST, "The line is not a single JSON-RPC message.")

    def _reject_message(self, message: Any, code: int, reason: str) -> None:
        """Report an invalid message to the side that waits for it, which would otherwise block forever."""
        if isinstance(message, dict) and ("result" in message or "error" in message):
            self._resolve_request(message, MCPError(types.PARSE_ERROR, reason))
        elif self._is_server:
            self._send_message(id=_get_request_id(message), error={"code": code, "message": reason})

    def _resolve_request(self, message: JsonObject, result: JsonObject | MCPError) -> None:
        pending = self._pending_requests.get(_get_request_id(message) or "")
        if pending is None or pending.response.done():
            return
        self._bytes_since_response = 0
        if isinstance(result, MCPError):
            pending.response.set_exception(result)
        else:
            pending.response.set_result(result)

    def _dispatch_notification(self, method: str, params: Params) -> None:
        match method, params:
            case "notifications/cancelled", {"requestId": int() | str() as request_id}:
                if task := self._request_tasks.pop(request_id, None):
                    task.cancel()
            case "notifications/progress", {"progressToken": int(token), "progress": int() | float() as progress}:
                pending = self._pending_requests.get(token)
                if pending and pending.on_progress and params and len(self._tasks) < MAX_HANDLER_TASKS:
                    self._start_task(pending.on_progress(progress, params.get("total"), params.get("message")))
            case _:
                self._start_task(self._on_notification(method, params))

    async def _handle_request(self, request_id: RequestId, method: str, params: Params) -> None:
        try:
            self._send_message(id=request_id, result=await self._on_request(request_id, method, params))
        except Exception as error:
            self._send_message(id=request_id, error=modern_error_data(error).model_dump(exclude_none=True))
        finally:
            self._request_tasks.pop(request_id, None)

    def _start_task(self, awaitable: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(awaitable)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _get_request_id(message: Any) -> RequestId | None:
    value = message.get("id") if isinstance(message, dict) else None
    return value if type(value) is int or (type(value) is str and value.isprintable()) else None


def _decode_leniently(data: bytes) -> Any:
    """Parse JSON that may hold NaN or invalid UTF-8, only to find its id. Returns None on failure."""
    with suppress(ValueError, RecursionError):
        return json.loads(data.decode(errors="replace"))
    return None
