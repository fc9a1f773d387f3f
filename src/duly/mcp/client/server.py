"""The public client, `duly.mcp.Server`, which declares another server's tools for an Agent or a Runtime."""

import asyncio
import atexit
import logging
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Self, Unpack

from duly.concurrency import ASYNC_IO, BLOCKING_IO, BackgroundLoop, IOBackend, run_sync
from duly.core.errors import suggest_name
from duly.mcp.client.address import ServerAddress
from duly.mcp.client.definitions import InvalidDefinitionError, RemoteAction, validate_key_argument
from duly.mcp.client.results import build_tool_value, get_payload_or_blocks
from duly.mcp.context import JsonObject
from duly.tools import Context, ReadOptions, Tool, WriteOptions

try:
    from duly.mcp.client.connection import Connection
    from duly.mcp.client.tools import RemoteTool
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('duly.mcp requires the `mcp` extra: pip install "duly[mcp]"') from error

logger = logging.getLogger("duly")

# A connection is bound to one event loop, while its callers may be on any loop or on none. No hook runs on this loop,
# so no hook can block it.
_CONNECTION_LOOP = BackgroundLoop()


class Server:
    """An MCP server, given by a `command` to start or a `url`. It connects on first use, and reconnects as needed.

    Declare its tools with `read` and `write`, and pass `tools()` to an Agent or a Runtime.

    Args:
        command: The executable to start and connect to over stdio.
        args: Its arguments.
        env: Its environment variables. It inherits only a few others, such as PATH and HOME.
        cwd: Its working directory.
        url: A Streamable HTTP endpoint, instead of `command`.
        headers: Headers for each request to `url`.
        prefix: Prepended to each tool's name, to distinguish the tools of two servers.

    Raises:
        TypeError: `command` is a list, or `args` is a string.
        ValueError: Both or neither of `command` and `url` are given, or an option belongs to the other one.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Iterable[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
    ) -> None:
        if isinstance(command, list | tuple):
            raise TypeError('`command` must be only the executable, as in Server("python", ["server.py"]).')
        if isinstance(args, str):
            raise TypeError(f"`args` must be a list, not a string. Use [{args!r}].")
        address = ServerAddress(
            command=None if command is None else os.fspath(command),
            args=[os.fspath(arg) for arg in args],
            env=dict(env or {}),
            cwd=None if cwd is None else os.fspath(cwd),
            url=url,
            headers=dict(headers or {}),
        )
        self._connection = Connection(address.command or "at `url`", address)
        self._prefix = prefix
        self._declared_tools: dict[str, Tool[..., Any]] = {}
        atexit.register(self.close)

    def read(self, name: str, /, **options: Unpack[ReadOptions]) -> Tool[..., Any]:
        """Declare one of the server's tools as a read.

        Args:
            name: The tool's name on the server.
            **options: The options of `@duly.read`.

        Returns:
            The tool, which takes the hooks of `@duly.read`.

        Raises:
            ConnectionError: The server cannot be reached.
            LookupError: The server has no such tool.
            ValueError: An option, or the server's definition of the tool, is invalid.
        """
        self._declared_tools[name] = self._build_tool(RemoteTool(self._connection, self._get_definition(name)), options)
        return self._declared_tools[name]

    def write(
        self,
        name: str,
        /,
        *,
        key_argument: str | None = None,
        failed: Callable[[Any], bool] | None = None,
        extra_arguments: bool = False,
        **options: Unpack[WriteOptions],
    ) -> Tool[..., Any]:
        """Declare one of the server's tools as a write.

        Args:
            name: The tool's name on the server.
            key_argument: The argument that is hidden from the model and receives the idempotency key.
            failed: Given an `isError` result, returns whether it proves that the tool had no effect. Otherwise such a
                result makes the write `unknown`.
            extra_arguments: Forward arguments that the tool's schema does not declare, instead of rejecting them.
            **options: The options of `@duly.write`.

        Returns:
            The tool, which takes the hooks of `@duly.write`.

        Raises:
            ConnectionError: The server cannot be reached.
            LookupError: The server has no such tool.
            ValueError: An option, or the server's definition of the tool, is invalid.
        """
        validate_key_argument(name, key_argument, options)
        is_failure = (lambda _, payload: failed(payload)) if failed else None
        remote = RemoteTool(self._connection, self._get_definition(name), True, key_argument, is_failure)
        self._declared_tools[name] = self._build_tool(remote, options, extra_arguments)
        return self._declared_tools[name]

    def tools(self) -> list[Tool[..., Any]]:
        """Return all of the server's tools.

        Returns:
            The tools. An undeclared tool is a write that requires approval. A tool with a malformed definition is
            omitted, with a logged warning.

        Raises:
            ConnectionError: The server cannot be reached.
        """
        tools = []
        for name in self._get_definitions() | self._connection.definition_errors:
            try:
                tools.append(self._declared_tools.get(name) or self._build_undeclared_tool(name))
            except InvalidDefinitionError as error:
                logger.warning("A tool of the server is omitted. %s", error)
        return tools

    def call(self, name: str, /, **arguments: Any) -> Any:
        """Call a tool with no checks and no ledger record, as a rule or a `verify` hook does to read state.

        Args:
            name: The tool's name on the server.
            **arguments: The tool's arguments.

        Returns:
            The structured content, else the text parsed as JSON, else the text. With a block that is not text and no
            structured content, the list of content blocks.

        Raises:
            ConnectionError: The server has never been reached.
            LookupError: The server has no such tool.
            duly.core.Doubt: The call failed, or the server returned an error.
        """
        return run_sync(self._call_tool(BLOCKING_IO, name, arguments))

    async def acall(self, name: str, /, **arguments: Any) -> Any:
        """The async form of `call`."""
        return await self._call_tool(ASYNC_IO, name, arguments)

    def close(self) -> None:
        """Disconnect, and stop a server that `command` started. Leaving a `with` block or exiting does the same."""
        run_sync(self._close_connection(BLOCKING_IO))

    def __enter__(self) -> Self:
        run_sync(self._ensure_connected(BLOCKING_IO))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self._ensure_connected(ASYNC_IO)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_connection(ASYNC_IO)

    async def _call_tool(self, io: IOBackend, name: str, arguments: JsonObject) -> Any:
        await self._ensure_connected(io)
        remote = RemoteTool(self._connection, self._get_definition(name))
        return get_payload_or_blocks(await _run_on_connection_loop(io, remote.call_from_hook(arguments)))

    async def _ensure_connected(self, io: IOBackend) -> None:
        if self._connection.definitions is None:
            await _run_on_connection_loop(io, self._connection.get_session())

    async def _close_connection(self, io: IOBackend) -> None:
        atexit.unregister(self.close)
        await _run_on_connection_loop(io, self._connection.close())

    def _get_definitions(self) -> dict[str, JsonObject]:
        run_sync(self._ensure_connected(BLOCKING_IO))
        return self._connection.definitions or {}

    def _get_definition(self, name: str) -> JsonObject:
        if name in (definitions := self._get_definitions()):
            return definitions[name]
        if name in self._connection.definition_errors:
            raise InvalidDefinitionError(f"{name}: {self._connection.definition_errors[name]}")
        hint = suggest_name(name, definitions) or f" Its tools are: {', '.join(definitions)}."
        raise LookupError(f"The server has no tool `{name}`.{hint}")

    def _build_undeclared_tool(self, name: str) -> Tool[..., Any]:
        tool = self._build_tool(RemoteTool(self._connection, self._get_definition(name), is_write=True), {})
        tool.approval(lambda: True)
        return tool

    def _build_tool(self, remote: RemoteTool, options: Mapping[str, Any], allow_extra: bool = False) -> Tool[..., Any]:
        async def call_server(context: Context[Any]) -> Any:
            return build_tool_value(await _run_on_connection_loop(ASYNC_IO, remote.call_as_tool(tool, context)))

        name = options.get("name") or self._prefix + remote.definition["name"]
        action = RemoteAction(name, remote.definition, remote.key_argument, remote.is_write and not allow_extra)
        tool = Tool(call_server, action, writes=remote.is_write, options=options)
        return tool


async def _run_on_connection_loop[T](io: IOBackend, coroutine: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, _CONNECTION_LOOP.get_loop())
    try:
        await io.wait(future, None)
        return future.result()
    finally:
        future.cancel()
