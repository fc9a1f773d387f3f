"""The connection to an upstream server: `Connection` opens a `Session` on demand, and another when that one closes."""

import asyncio
import contextvars
import logging
from asyncio import sleep
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import httpx2
import mcp_types as types
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged, event_from_wire
from mcp_types.methods import validate_server_result
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION
from pydantic import ValidationError

from duly.concurrency import Backoff
from duly.core.serialization import encode_json
from duly.mcp.client.address import ServerAddress
from duly.mcp.client.definitions import compute_fingerprint
from duly.mcp.client.transports import (
    HttpRefusalError,
    ResponseTooLargeError,
    Transport,
    open_http_transport,
    open_stdio_transport,
)
from duly.mcp.context import JsonObject, RelayContext
from duly.mcp.jsonrpc import CONNECTION_CLOSED_MESSAGE, MAX_RESPONSE_BYTES, RESPONSE_TOO_LARGE_MESSAGE

logger = logging.getLogger("duly")

CONNECT_TIMEOUT_SECONDS = 60  # npx and uvx may download the server first
DISCOVER_TIMEOUT_SECONDS = 10
LIST_TIMEOUT_SECONDS = 10
MIN_RECONNECT_DELAY_SECONDS, MAX_RECONNECT_DELAY_SECONDS = 0.1, 5.0
MAX_PAGES = 1000
CLIENT_INFO = {"name": "duly", "version": version("duly")}


class ServerUnavailableError(ConnectionError):
    """The request did not reach the server."""


class RequestRefusedError(ServerUnavailableError):
    """The server's HTTP layer refused the request, so no handler ran."""

    def __init__(self, message: str, is_rate_limit: bool = False) -> None:
        super().__init__(message)
        self.is_rate_limit = is_rate_limit


class DefinitionChangedError(Exception):
    """The server has changed or removed the tool, so the call was not sent."""


class Connection:
    """A reconnecting client of one server, for use on one event loop.

    Attributes:
        name: The server's name in messages.
        address: Where the server is.
        definitions: The well-formed tools in its last list, by name; None if it has never responded.
        definition_errors: The error of each malformed tool in that list, by name.
        capabilities: What the server declared when it last connected.
        on_change: Called when the server's tools, prompts or resources change.
    """

    def __init__(self, name: str, address: ServerAddress) -> None:
        self.name, self.address = name, address
        self.definitions: dict[str, JsonObject] | None = None
        self.definition_errors: dict[str, str] = {}
        self.capabilities = types.ServerCapabilities()
        self.on_change: Callable[[ServerEvent], None] = lambda _: None
        self._fingerprints: dict[str, bytes] = {}
        self._session: Session | None = None
        self._connect_task: asyncio.Task[Session] | None = None
        self._refresh_task: asyncio.Task[None] | None = None
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._is_tool_list_stale = self._is_closed = False
        self._should_discover = True
        self._backoff = Backoff(MIN_RECONNECT_DELAY_SECONDS, MAX_RECONNECT_DELAY_SECONDS)
        self._reconnect_delay = 0.0

    async def get_session(self) -> Session:
        """Return the open session, or connect. Concurrent callers share one attempt, which outlives any of them.

        Raises:
            ServerUnavailableError: The server cannot be reached, or `close` has been called.
        """
        if self._session and not self._session.closed.is_set():
            return self._session
        if self._is_closed:
            raise ServerUnavailableError(f"The connection to the server {self.name} is closed.")
        if self._connect_task is None or self._connect_task.done():
            self._connect_task = _start_detached_task(self._connect_with_backoff())
        return await asyncio.shield(self._connect_task)

    async def call_tool(
        self, tool_name: str, arguments: JsonObject, expected_fingerprint: bytes, relay: RelayContext | None = None
    ) -> JsonObject:
        """Call a tool, or raise `DefinitionChangedError` if its definition no longer has `expected_fingerprint`."""
        if self._refresh_task and not self._refresh_task.done():
            await asyncio.shield(self._refresh_task)

        def check_fingerprint() -> None:
            if self._fingerprints.get(tool_name) != expected_fingerprint:
                raise DefinitionChangedError(tool_name)

        params = {"name": tool_name, "arguments": arguments}
        return await self.send_request("tools/call", params, relay, check_fingerprint)

    async def send_request(
        self,
        method: str,
        params: JsonObject,
        relay: RelayContext | None = None,
        before_send: Callable[[], None] = lambda: None,
    ) -> JsonObject:
        """Send a request and return its result. It is retried once, and only if the server cannot have handled it.

        Raises:
            ServerUnavailableError: No handler of the server received the request.
            MCPError: The server returned an error, or its response was lost.
        """
        for _ in range(2):
            session = await self.get_session()
            before_send()
            try:
                result = await session.send_request(method, params, relay)
            except MCPError as error:
                self._raise_unless_retryable(error)
                session.closed.set()
            else:
                self._backoff.reset()
                self._reconnect_delay = 0
                return result
        raise ServerUnavailableError(f"The server {self.name} does not accept requests.")

    def _raise_unless_retryable(self, error: MCPError) -> None:
        match cause := error.__cause__:
            case HttpRefusalError():
                message = f"The server {self.name} refused the request: {cause}."
                raise RequestRefusedError(message, cause.is_rate_limit) from None
            case ResponseTooLargeError():
                raise MCPError(error.code, str(cause)) from None
            # A failed GET is an attempt to resume the response to a request that the server did receive.
            case httpx2.PoolTimeout() if cause.request.method == "POST":
                raise ServerUnavailableError(f"All connections to the server {self.name} are in use.") from None
            case httpx2.ConnectError() | httpx2.ConnectTimeout() if cause.request.method == "POST":
                return
        if not isinstance(error, SessionNotFoundError):
            raise error

    async def refresh_tools(self) -> None:
        """List the tools again, if a session is open. On failure, the previous list is kept."""
        await asyncio.shield(self._schedule_refresh())

    async def close(self) -> None:
        self._is_closed = True
        if self._session:
            self._session.closed.set()
        for task in (self._connect_task, self._refresh_task):
            if task:
                task.cancel()
        await asyncio.gather(*self._session_tasks, return_exceptions=True)

    async def _connect_with_backoff(self) -> Session:
        # Only a successful request resets the delay, so a server that crashes at each call is not restarted in a loop.
        delay, self._reconnect_delay = self._reconnect_delay, self._backoff.next_delay()
        await sleep(delay)
        try:
            try:
                self._session = await self._open_session(self._should_discover)
            except ConnectionClosedError:
                if self.address.url:
                    raise
                # Some older servers exit if the first request is not the handshake.
                self._session = await self._open_session(not self._should_discover)
        except Exception as error:
            reason = self._describe_error(error)
            raise ServerUnavailableError(f"The server {self.name} cannot be reached: {reason}.") from error
        return self._session

    async def _open_session(self, should_discover: bool) -> Session:
        opened: asyncio.Future[Session] = asyncio.get_running_loop().create_future()
        task = _start_detached_task(self._run_session(opened, should_discover))
        self._session_tasks.add(task)
        task.add_done_callback(self._session_tasks.discard)
        try:
            return await asyncio.wait_for(opened, CONNECT_TIMEOUT_SECONDS)
        finally:
            if opened.cancelled():
                task.cancel()

    async def _run_session(self, opened: asyncio.Future[Session], should_discover: bool) -> None:
        """Own one transport, which the SDK requires to be opened and closed by the same task."""
        open_transport = open_http_transport if self.address.url else open_stdio_transport
        try:
            async with open_transport(self.address, self._handle_notification) as transport:
                session = Session(transport)
                await session.negotiate_version(should_discover)
                self.capabilities, self._should_discover = session.capabilities, should_discover
                await self._load_tools(session)
                opened.set_result(session)
                subscription = _start_detached_task(session.subscribe_to_changes())
                await session.closed.wait()
                subscription.cancel()
                if not self._is_closed:
                    logger.warning("The server %s has disconnected. The next call reconnects.", self.name)
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)
            elif not opened.cancelled():
                opened.result().closed.set()

    async def _handle_notification(self, method: str, params: object) -> None:
        event = event_from_wire(method, None)
        if isinstance(event, ToolsListChanged):
            self._schedule_refresh()
        elif event:
            self.on_change(event)

    def _schedule_refresh(self) -> asyncio.Task[None]:
        self._is_tool_list_stale = True
        if self._refresh_task is None or self._refresh_task.done():
            self._refresh_task = _start_detached_task(self._refresh_while_stale())
        return self._refresh_task

    async def _refresh_while_stale(self) -> None:
        try:
            async with asyncio.timeout(LIST_TIMEOUT_SECONDS):
                if self._connect_task:
                    await asyncio.wait([self._connect_task])
                while self._is_tool_list_stale and self._session and not self._session.closed.is_set():
                    self._is_tool_list_stale = False
                    await self._load_tools(self._session)
        except Exception as error:
            logger.warning("The server %s did not list its tools: %s.", self.name, self._describe_error(error))

    async def _load_tools(self, session: Session) -> None:
        self.definitions, self.definition_errors = await session.list_tools()
        previous_fingerprints = self._fingerprints
        self._fingerprints = {name: compute_fingerprint(tool) for name, tool in self.definitions.items()}
        if previous_fingerprints != self._fingerprints:
            self.on_change(ToolsListChanged())

    def _describe_error(self, error: BaseException) -> str:
        """Describe a failure without the server's `args`, `url` or `headers`, which may hold a secret."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        match error:
            case TimeoutError():
                return "it timed out"
            case OSError(filename=filename) if filename:
                hint = " (`command` is only the executable; put its arguments in `args`)" * (" " in str(filename))
                return f"{error.strerror}: {filename}{hint}"
            case MCPError(__cause__=HttpRefusalError() | ResponseTooLargeError() as cause):
                return str(cause)
            case ConnectionClosedError() if self.address.command and error.message == CONNECTION_CLOSED_MESSAGE:
                return "it exited, and may have written the reason to standard error"
            case MCPError():
                return error.message.rstrip(".") + " (check `url` and `headers`)" * bool(self.address.url)
            case _:
                return str(error) if type(error) is ValueError else type(error).__name__


def _start_detached_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that has none of the caller's context variables, and whose exception need not be retrieved."""
    task = asyncio.create_task(coroutine, context=contextvars.Context())
    task.add_done_callback(lambda finished: finished.cancelled() or finished.exception())
    return task


class Session:
    """The protocol over one open transport, in the revision that the server supports."""

    def __init__(self, transport: Transport) -> None:
        self.closed = transport.closed
        self.capabilities = types.ServerCapabilities()
        self.version = LATEST_MODERN_VERSION
        self._outbound = transport.outbound
        self._header_arguments: dict[str, dict[tuple[str, ...], str]] = {}  # by tool, from `x-mcp-header`

    async def negotiate_version(self, should_discover: bool) -> None:
        """Perform the handshake of the older revisions. With `should_discover`, try the newest revision first."""
        if should_discover and await self._try_discover():
            return
        params = {"protocolVersion": LATEST_HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO}
        try:
            response = await self._outbound.send_raw_request("initialize", params, {"cancel_on_abandon": False})
        except MCPError as error:
            # A server that started slowly has now read `server/discover`, and accepts only the newest revision.
            if error.code == types.UNSUPPORTED_PROTOCOL_VERSION and await self._try_discover():
                return
            raise
        result = types.InitializeResult.model_validate(response)
        if result.protocol_version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise ValueError(f"it uses the unsupported protocol version {result.protocol_version:.40}")
        self.version, self.capabilities = result.protocol_version, result.capabilities
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version}
        await self._outbound.notify("notifications/initialized", None, {"headers": headers})

    async def _try_discover(self) -> bool:
        try:
            async with asyncio.timeout(DISCOVER_TIMEOUT_SECONDS):
                result = types.DiscoverResult.model_validate(await self.send_request("server/discover", {}))
        except ConnectionClosedError as error:
            if isinstance(error.__cause__, HttpRefusalError):
                return False  # a proxy may refuse this method and allow the handshake
            raise
        except MCPError, TimeoutError, ValidationError:
            return False
        self.capabilities = result.capabilities
        return self.version in result.supported_versions

    async def send_request(self, method: str, params: JsonObject, relay: RelayContext | None = None) -> JsonObject:
        """Send a request, and return its result as JSON after validating it against the protocol."""
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version}
        options: CallOptions = {"headers": headers, "cancel_on_abandon": method != "server/discover"}
        if relay and relay.on_progress:
            options["on_progress"] = relay.on_progress  # type: ignore[typeddict-item]
        if self.version == LATEST_MODERN_VERSION:
            headers |= self._build_routing_headers(method, params)
            params = params | (relay.input_responses if relay else {}) | {"_meta": self._build_meta(relay)}
        result = await self._outbound.send_raw_request(method, params, options)
        # Structured content may be large, and may be any value.
        envelope = result | {"structuredContent": {}} if "structuredContent" in result else result
        if method == "tools/list" and isinstance(tools := result.get("tools"), list):
            # `list_tools` validates each definition separately, so that a malformed one disables only itself.
            result["tools"] = [tool for tool in tools if isinstance(tool, dict)]
            envelope = result | {"tools": []}
        try:
            validate_server_result(method, self.version, envelope)
        except ValidationError:
            raise MCPError(types.INTERNAL_ERROR, f"its response to {method} violates the protocol") from None
        (result.get("_meta") or {}).pop(types.SERVER_INFO_META_KEY, None)
        return _remove_nulls(result)

    def _build_meta(self, relay: RelayContext | None) -> JsonObject:
        """A relayed request declares the capabilities of the client that would have to provide requested input."""
        return {
            types.PROTOCOL_VERSION_META_KEY: self.version,
            types.CLIENT_INFO_META_KEY: CLIENT_INFO,
            types.CLIENT_CAPABILITIES_META_KEY: (relay and relay.client_capabilities) or {},
        }

    def _build_routing_headers(self, method: str, params: JsonObject) -> dict[str, str]:
        headers = {inbound.MCP_METHOD_HEADER: method}
        if key := inbound.NAME_BEARING_METHODS.get(method):
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(params[key])
        if method == "tools/call":
            headers |= inbound.mcp_param_headers(self._header_arguments.get(params["name"], {}), params["arguments"])
        return headers

    async def list_all_pages(self, method: str, items_key: str) -> list[JsonObject]:
        """Return the items of every page of a list. Raises `ValueError` past the limit on pages or bytes."""
        items: list[JsonObject] = []
        cursor, byte_count = None, 0
        for _ in range(MAX_PAGES):
            page = await self.send_request(method, {"cursor": cursor} if cursor else {})
            items += map(_remove_nulls, page[items_key])
            if not (cursor := page.get("nextCursor")):
                return items
            if (byte_count := byte_count + len(encode_json(page))) > MAX_RESPONSE_BYTES:
                raise ValueError(RESPONSE_TOO_LARGE_MESSAGE)
        raise ValueError(f"its {method} has more than {MAX_PAGES} pages")

    async def list_tools(self) -> tuple[dict[str, JsonObject], dict[str, str]]:
        """Return the well-formed tool definitions and the error of each malformed one, both by name."""
        definitions, errors = {}, {}
        for tool in await self.list_all_pages("tools/list", "tools") if self.capabilities.tools is not None else ():
            if error := _find_definition_error(tool):
                errors[str(tool.get("name"))] = error
            else:
                definitions[tool["name"]] = tool
        self._header_arguments = {
            name: inbound.x_mcp_header_map(tool["inputSchema"])
            for name, tool in definitions.items()
            if not inbound.find_invalid_x_mcp_header(tool["inputSchema"])
        }
        return definitions, errors

    async def subscribe_to_changes(self) -> None:
        """Subscribe to list changes, which the newest revision sends only on request. A server may not support it."""
        notifications = dict.fromkeys(("toolsListChanged", "promptsListChanged", "resourcesListChanged"), True)
        if self.version == LATEST_MODERN_VERSION:
            with suppress(MCPError):
                await self.send_request("subscriptions/listen", {"notifications": notifications})


def _remove_nulls(members: JsonObject) -> JsonObject:
    return {key: value for key, value in members.items() if value is not None}


def _find_definition_error(definition: JsonObject) -> str | None:
    """Validate a tool against the last handshake revision, which is the strictest about `inputSchema`."""
    if isinstance(definition.get("outputSchema"), dict):  # later revisions allow an output schema of any type
        definition = definition | {"outputSchema": {"type": "object"}}
    try:
        validate_server_result("tools/list", LATEST_HANDSHAKE_VERSION, {"tools": [definition]})
    except ValidationError as error:
        details = error.errors()[0]
        return f"the definition is malformed at {'.'.join(map(str, details['loc'][2:5]))}: {details['msg']}."
    return None
