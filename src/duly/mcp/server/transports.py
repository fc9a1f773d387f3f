"""The server's transports: stdio, and Streamable HTTP at /mcp."""

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import mcp_types as types
from mcp.server.connection import Connection, NotifyOnlyOutbound
from mcp.server.runner import ServerRunner
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp.shared.transport_context import TransportContext
lazy from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
lazy from mcp.server.auth.provider import AccessToken
lazy from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
lazy from starlette.applications import Starlette
lazy from starlette.middleware.cors import CORSMiddleware
lazy from starlette.requests import Request
lazy from starlette.responses import JSONResponse
lazy from starlette.routing import Route
lazy from starlette.types import ASGIApp, Receive, Scope, Send

from duly.core.serialization import decode_json
from duly.mcp.context import JsonObject
from duly.mcp.jsonrpc import JsonRpcPeer, Params, RequestId
from duly.mcp.server.service import PRINCIPAL_SCOPE_KEY, Service
lazy from duly.web import AuthConfig, AuthenticationError, RequestValidationMiddleware, serve_http

READ_CHUNK_BYTES = 1 << 16
MAX_QUEUED_CHUNKS = 256
DRAIN_TIMEOUT_SECONDS = 1.5  # a client that has closed the input sends a signal after two seconds

ENDPOINT_PATH = "/mcp"
METADATA_PATH = "/.well-known/oauth-protected-resource"


def _add_stop_handler(stop: Callable[[], None]) -> None:
    """Call `stop` on SIGINT or SIGTERM, which would otherwise end the process during a write."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # Windows
            asyncio.get_running_loop().add_signal_handler(signal_number, stop)


@dataclass(frozen=True)
class StdioStreams:
    """The original standard input and output, reserved for the protocol."""

    input_fd: int
    output: BinaryIO

    def write_line(self, line: bytes) -> None:
        self.output.write(line)
        self.output.flush()


def reserve_stdio() -> StdioStreams:
    """Take over stdio. Afterwards the application prints to standard error, and its standard input is empty."""
    streams = StdioStreams(os.dup(0), os.fdopen(os.dup(1), "wb"))
    sys.stdout.flush()
    os.dup2(2, 1)
    null_fd = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_fd, 0)
    os.close(null_fd)
    return streams


async def serve_stdio(service: Service, streams: StdioStreams) -> None:
    """Serve one client until the input ends or a signal arrives."""
    peer = StdioDispatcher(service, streams).peer
    _add_stop_handler(peer.close)
    queue_slots = threading.Semaphore(MAX_QUEUED_CHUNKS)

    def receive_chunk(chunk: bytes) -> None:
        queue_slots.release()
        peer.receive_data(chunk)

    async def handle_end_of_input() -> None:
        service.listen_handler.close()
        await peer.drain(DRAIN_TIMEOUT_SECONDS)

    def read_input(loop: asyncio.AbstractEventLoop) -> None:
        # On a thread: the input may be a pipe, a terminal or a file, and must be read while writing the output blocks.
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError):
                while chunk := os.read(streams.input_fd, READ_CHUNK_BYTES):
                    queue_slots.acquire()
                    loop.call_soon_threadsafe(receive_chunk, chunk)
            loop.call_soon_threadsafe(lambda: service.tasks.start_task(handle_end_of_input()))

    threading.Thread(target=read_input, args=[asyncio.get_running_loop()], name="duly-stdin", daemon=True).start()
    async with service.run_background_tasks():
        await peer.wait_closed()


class StdioDispatcher:
    """Passes each message to the SDK's runner for its revision: stateless, or with a handshake."""

    def __init__(self, service: Service, streams: StdioStreams) -> None:
        self.peer = JsonRpcPeer(
            streams.write_line, decode_json, self._handle_request, self._handle_notification, is_server=True
        )
        self._service = service
        self._handshake_runner = ServerRunner(service, Connection.for_loop(self.peer), None)

    async def _handle_request(self, request_id: RequestId, method: str, params: Params) -> JsonObject:
        meta = (params or {}).get("_meta")
        meta = meta if isinstance(meta, dict) else {}
        is_stateless = types.PROTOCOL_VERSION_META_KEY in meta and method != "initialize"
        runner = self._create_stateless_runner(method, params) if is_stateless else self._handshake_runner
        context: Any = DispatchContext(self.peer, request_id, meta.get("progressToken"), not is_stateless)
        return await runner.on_request(context, method, params)

    def _create_stateless_runner(self, method: str, params: Params) -> ServerRunner[Any]:
        route = classify_inbound_request({"method": method, "params": params})
        if isinstance(route, InboundLadderRejection):
            raise MCPError(route.code, route.message, route.data)
        outbound = NotifyOnlyOutbound(self.peer)
        connection = Connection.from_envelope(
            route.protocol_version, None, route.client_capabilities, outbound=outbound
        )
        return ServerRunner(self._service, connection, None)

    async def _handle_notification(self, method: str, params: Params) -> None:
        context: Any = DispatchContext(self.peer, None, None, can_send_request=True)
        await self._handshake_runner.on_notify(context, method, params)


@dataclass(slots=True)
class DispatchContext:
    """Implements the SDK's protocol of this name, through which a handler sends messages to its client."""

    peer: JsonRpcPeer
    request_id: RequestId | None
    progress_token: Any
    can_send_request: bool
    message_metadata = None

    @property
    def transport(self) -> TransportContext:
        return TransportContext(kind="stdio", can_send_request=self.can_send_request)

    async def send_raw_request(self, method: str, params: Params, opts: CallOptions | None = None) -> JsonObject:
        return await self.peer.send_raw_request(method, params, opts)

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        await self.peer.notify(method, params)

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        params = {"progressToken": self.progress_token, "progress": progress, "total": total, "message": message}
        await self.notify("notifications/progress", {key: value for key, value in params.items() if value is not None})


async def serve_streamable_http(service: Service, listener: socket.socket, auth: AuthConfig | None) -> None:
    """Serve on the open socket `listener` until a signal arrives."""
    session_manager = StreamableHTTPSessionManager(service)
    _add_stop_handler(service.listen_handler.close)
    async with service.run_background_tasks(), session_manager.run():
        await serve_http(_build_app(StreamableHTTPASGIApp(session_manager), listener.getsockname()[0], auth), listener)


def _build_app(endpoint: ASGIApp, host: str, auth: AuthConfig | None) -> ASGIApp:
    if auth is None:
        return RequestValidationMiddleware(Starlette(routes=[Route(ENDPOINT_PATH, endpoint)]), host)
    routes = [Route(ENDPOINT_PATH, BearerAuthMiddleware(endpoint, auth))]
    if jwt := auth.jwt:
        metadata = JSONResponse({"resource": jwt.audience, "authorization_servers": [jwt.issuer]})
        routes += [Route(path, metadata, methods=["GET"]) for path in (METADATA_PATH, METADATA_PATH + ENDPOINT_PATH)]
    exposed_headers = ["Mcp-Session-Id", "WWW-Authenticate"]
    app = CORSMiddleware(Starlette(routes=routes), auth.origins, ["*"], ["*"], expose_headers=exposed_headers)
    return RequestValidationMiddleware(app, host, hosts=auth.hosts, origins=auth.origins)


@dataclass
class BearerAuthMiddleware:
    """Requires a valid bearer token, and passes its principal to `app`. The token never reaches an upstream server."""

    app: ASGIApp
    auth: AuthConfig

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            principal = await self.auth.authenticate_header(request.headers.get("authorization"))
        except AuthenticationError as error:
            challenge = 'Bearer error="invalid_token"'
            if self.auth.jwt:
                metadata_url = request.url.replace(path=METADATA_PATH + ENDPOINT_PATH, query="")
                challenge += f', resource_metadata="{metadata_url}"'
            body = {"error": "invalid_token", "error_description": str(error)}
            return await JSONResponse(body, 401, {"WWW-Authenticate": challenge})(scope, receive, send)
        # The SDK restricts a session to the user who opened it.
        user = AuthenticatedUser(AccessToken(token="", client_id=ascii((principal.tenant, principal.id)), scopes=[]))
        return await self.app({**scope, PRINCIPAL_SCOPE_KEY: principal, "user": user}, receive, send)
