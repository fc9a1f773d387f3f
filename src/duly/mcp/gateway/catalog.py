"""Decides which tools a gateway serves, and under which names.

A pin is a tool's definition as it was first seen or last accepted, stored in the ledger. `UpstreamServers` does the
I/O with the servers and the ledger, and `Catalog` compares the servers' tool lists with the configuration and the pins.
"""

import asyncio
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, Self

from duly.actions.types import make_sent_name
from duly.concurrency import ASYNC_IO
from duly.core import Problem
from duly.core.errors import suggest_name
from duly.ledger import Ledger
from duly.ledger.admin import Pin, Pins, add_pins, get_pins, list_other_gateway_tools
from duly.mcp.client.connection import Connection, ServerUnavailableError
from duly.mcp.client.definitions import InvalidDefinitionError, compute_fingerprint
from duly.mcp.context import JsonObject
from duly.mcp.gateway.config import UNLISTED_TOOL, GatewayConfig, PreviewConfig, ToolConfig, VerifyConfig
from duly.mcp.gateway.expressions import find_schema_mismatches
from duly.mcp.gateway.hooks import build_tool
from duly.tools import Tool
from duly.web.config import ConfigError, KeyPath, format_error

DEFINITION_CHANGED = Problem(
    "definition_changed", "Its server has changed this tool. It is withheld until a person accepts the change."
)
INVALID_DEFINITION = Problem("withheld", "This tool is withheld because its definition is malformed. Tell the user.")
INVALID_CONFIG = Problem("withheld", "This tool is withheld because its configuration is invalid. Tell the user.")


@dataclass(frozen=True)
class ConfigIssue:
    """A mismatch between the configuration and a server.

    A fatal issue could disable a check or leave a write unknown, so the gateway does not start with one.
    """

    key_path: KeyPath
    message: str
    is_fatal: bool = False

    def __str__(self) -> str:
        return format_error(self.key_path, self.message)


@dataclass(frozen=True)
class DefinitionChange:
    """A tool whose current definition differs from its pin."""

    pinned: Pin
    current: Pin

    def __str__(self) -> str:
        message = "The server has changed this tool, so it is withheld. Review it with `duly gateway accept`."
        return format_error(_get_key_path(self.pinned.server, self.pinned.tool), message)


class UpstreamServers:
    """The connections to a gateway's servers, and the ledger that holds their pins. Use it with `async with`.

    Paths in the file are relative to its directory, because an MCP client may start the gateway in any directory.

    Args:
        config: The gateway's configuration.
        config_path: The file that it was read from.
        ledger_location: A path or URL that overrides the configured ledger.
    """

    def __init__(self, config: GatewayConfig, config_path: Path, ledger_location: str | None = None) -> None:
        self.config, self.config_path = config, config_path
        directory = config_path.absolute().parent
        self._explicit_location = ledger_location or _get_ledger_location(config, directory)
        self.ledger = Ledger(self._explicit_location or directory / "duly.db")
        self.connection_issues: list[ConfigIssue] = []
        self.connections: dict[str, Connection] = {}
        for name, server in config.servers.items():
            cwd = directory / Path(server.cwd or "").expanduser()
            self.connections[name] = Connection(name, server.model_copy(update={"cwd": str(cwd)}))

    async def __aenter__(self) -> Self:
        await asyncio.gather(*map(self._try_connect, self.connections.values()))
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(connection.close() for connection in self.connections.values()))
        self.ledger.close()

    async def _try_connect(self, connection: Connection) -> None:
        try:
            await connection.get_session()
        except ServerUnavailableError as error:
            self.connection_issues.append(ConfigIssue(("servers", connection.name), str(error)))

    async def check_default_ledger(self) -> None:
        """Raise `ConfigError` if another file in the directory keeps a tool of the same name in the default ledger.

        Either gateway would run the writes approved for the other, such as a staging refund in production.
        """
        if self._explicit_location:
            return
        names = {name for connection in self.connections.values() for name in connection.definitions or ()}
        names |= {tool.name or name for server in self.config.servers.values() for name, tool in server.tools.items()}
        names |= {pin.served_as for pin in (await self.load_pins()).values()}  # served even if their server is down
        for other_file, name in await self.ledger.read(
            ASYNC_IO, partial(list_other_gateway_tools, self.config_path.name)
        ):
            if name in names and self.config_path.with_name(other_file).exists():
                fix = f'Add ledger = "{self.config_path.stem}.db" at the top of this file.'
                raise ConfigError(self.config_path, [f"{other_file} also stores a tool {name} in duly.db. {fix}"])

    async def load_pins(self) -> Pins:
        return await self.ledger.read(ASYNC_IO, partial(get_pins, list(self.connections)))

    async def build_catalog(self, *, store_pins: bool) -> Catalog:
        """Build a catalog from the servers' last tool lists. With `store_pins`, new tools are pinned in the ledger."""
        stored_pins = await self.load_pins()
        while (new_pins := _create_missing_pins(self.config, self.connections, stored_pins)) and store_pins:
            await self.ledger.write(ASYNC_IO, partial(add_pins, list(new_pins.values()), self.config_path.name))
            stored_pins = await self.load_pins()
        return Catalog(self.config, self.connections, stored_pins | new_pins)


def _get_ledger_location(config: GatewayConfig, directory: Path) -> str | None:
    if config.ledger is None:
        return os.environ.get("DULY_LEDGER")
    return config.ledger if "://" in config.ledger else str(directory / Path(config.ledger).expanduser())


def _create_missing_pins(config: GatewayConfig, connections: Mapping[str, Connection], stored_pins: Pins) -> Pins:
    """Return pins for the listed tools that have none. A new tool never takes the name of one that has been served."""
    definitions = {
        (server, tool): definition
        for server, connection in connections.items()
        for tool, definition in (connection.definitions or {}).items()
    }
    names = {key: key[1] for key in definitions} | {key: pin.served_as for key, pin in stored_pins.items()}
    tool_configs = {(server, tool): config.servers[server].get_tool_config(tool) for server, tool in names}
    name_counts = Counter(
        make_sent_name(name) for key, name in names.items() if not (tool_configs[key].hidden or tool_configs[key].name)
    )

    def choose_name(server: str, tool: str) -> str:
        has_collision = name_counts[make_sent_name(tool)] > 1
        return tool_configs[server, tool].name or (add_server_prefix(server, tool) if has_collision else tool)

    return {
        (server, tool): Pin(server, tool, choose_name(server, tool), definition)
        for (server, tool), definition in definitions.items()
        if (server, tool) not in stored_pins
    }


def add_server_prefix(server: str, name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', server)}_{name}"


def _get_key_path(server: str, tool: str) -> KeyPath:
    return ("servers", server, "tools", tool)


class Catalog:
    """The tools that a gateway serves and withholds. It does no I/O.

    Attributes:
        config: The gateway's configuration.
        pins: A pin for every tool that the servers list.
        trusted_pins: The pins that match their server's current definition, including those of hidden tools.
        served_tools: Each served tool and its pin, by its served name.
        withheld_tools: The error for a call of each withheld tool, by its served name.
        changes: The tools that differ from their pins.
        issues: The mismatches between the configuration and the servers.
    """

    def __init__(self, config: GatewayConfig, connections: Mapping[str, Connection], all_pins: Pins) -> None:
        self.config, self._connections, self.pins = config, connections, all_pins
        self.trusted_pins: Pins = {}
        self.served_tools: dict[str, tuple[Pin, Tool[..., Any]]] = {}
        self.withheld_tools: dict[str, Problem] = {}
        self.changes: list[DefinitionChange] = []
        self.issues: list[ConfigIssue] = []
        self._taken_names: set[str] = set()
        for server, connection in connections.items():
            if connection.definitions is None:
                self._trust_stored_pins(server)
            else:
                self._compare_with_pins(server, connection.definitions)
                self._report_unavailable_tools(server, connection.definitions, connection.definition_errors)
        visible = [pin for pin in self.trusted_pins.values() if not self.get_tool_config(pin).hidden]
        name_counts = Counter(make_sent_name(pin.served_as) for pin in visible if not self.get_tool_config(pin).name)
        # A tool with a configured `name` comes last, so that it gets the error if that name is taken.
        for pin in sorted(visible, key=lambda pin: self.get_tool_config(pin).name is not None):
            is_unique = name_counts[make_sent_name(pin.served_as)] == 1
            default_name = pin.served_as if is_unique else add_server_prefix(pin.server, pin.tool)
            self._add_tool(pin, self.get_tool_config(pin).name or default_name)
        self.issues += self._check_shared_rules()

    def get_tool_config(self, pin: Pin) -> ToolConfig:
        return self.config.servers[pin.server].get_tool_config(pin.tool)

    def _trust_stored_pins(self, server: str) -> None:
        """Serve the pinned tools of a server that has not responded yet."""
        # If the file gives a pin's name to another tool, the server has renamed the pinned tool.
        configured_names = {tool.name for tool in self.config.servers[server].tools.values()}
        for key, pin in self.pins.items():
            if pin.server == server and (self.get_tool_config(pin).name or pin.served_as not in configured_names):
                self.trusted_pins[key] = pin

    def _compare_with_pins(self, server: str, definitions: Mapping[str, JsonObject]) -> None:
        for tool, definition in definitions.items():
            pin = self.pins[server, tool]
            if compute_fingerprint(pin.definition) == compute_fingerprint(definition):
                self.trusted_pins[server, tool] = pin
                continue
            self.changes.append(DefinitionChange(pin, replace(pin, definition=definition)))
            if not (tool_config := self.get_tool_config(pin)).hidden:
                self.withheld_tools[tool_config.name or pin.served_as] = DEFINITION_CHANGED

    def _report_unavailable_tools(
        self, server: str, definitions: Mapping[str, JsonObject], definition_errors: Mapping[str, str]
    ) -> None:
        server_config = self.config.servers[server]
        for tool, message in definition_errors.items():
            if not server_config.get_tool_config(tool).hidden:
                self.issues.append(ConfigIssue(_get_key_path(server, tool), message))
                self.withheld_tools[tool] = INVALID_DEFINITION
        unconfigured = [tool for tool in definitions if tool not in server_config.tools]
        for tool in server_config.tools:
            if tool not in definitions and tool not in definition_errors:
                # A removed tool is harmless. A misspelt name leaves the intended tool without its rules.
                similar = get_close_matches(tool, unconfigured, 1, 0.8)
                message = f"The server has no such tool.{suggest_name(tool, similar or definitions)}"
                self.issues.append(ConfigIssue(_get_key_path(server, tool), message, is_fatal=bool(similar)))

    def _add_tool(self, pin: Pin, name: str) -> None:
        config, key_path = self.get_tool_config(pin), _get_key_path(pin.server, pin.tool)
        read_pins = {key: self.trusted_pins.get((pin.server, read.call)) for key, read in config.get_reads().items()}
        read_definitions = {key: read_pin.definition for key, read_pin in read_pins.items() if read_pin}
        shared_rules = list(self.config.select_rules(pin.definition).values())
        issues = [*self._check_expressions(pin, read_definitions), *self._check_after(pin)]
        issues += [issue for key, read in config.get_reads().items() for issue in self._check_read(pin, key, read)]
        self.issues += issues
        try:
            if make_sent_name(name) in self._taken_names:
                raise ValueError(f"Another tool is served as {name}. Hide one of them, or give it another `name`.")
            tool = build_tool(
                name, config, self._connections[pin.server], pin.definition, read_definitions, shared_rules
            )
        except (TypeError, ValueError) as error:
            is_server_error = isinstance(error, InvalidDefinitionError)
            is_fatal = not is_server_error and config is not UNLISTED_TOOL
            self.issues.append(ConfigIssue(key_path, str(error).removeprefix(f"{name}: "), is_fatal))
            self.withheld_tools[name] = INVALID_DEFINITION if is_server_error else INVALID_CONFIG
            return
        if any(issue.is_fatal for issue in issues):
            self.withheld_tools[name] = INVALID_CONFIG
        else:
            self.served_tools[name] = (pin, tool)
            self._taken_names.add(make_sent_name(name))

    def _check_expressions(self, pin: Pin, read_definitions: Mapping[str, JsonObject]) -> Iterator[ConfigIssue]:
        config = self.get_tool_config(pin)
        result_sources: dict[KeyPath, JsonObject | None] = {
            ("verify", "expect"): read_definitions.get("verify"),
            ("preview", "show"): read_definitions.get("preview"),
            ("is_error",): pin.definition,
        }
        for subpath, expression in config.iter_expressions():
            schemas = {"args": pin.definition["inputSchema"]}
            if (source := result_sources.get(subpath)) and "outputSchema" in source:
                schemas["result"] = source["outputSchema"]
            key_path = (*_get_key_path(pin.server, pin.tool), *subpath)
            for variable, schema in schemas.items():
                mismatches = find_schema_mismatches(expression, variable, schema, config.key_argument)
                yield from (ConfigIssue(key_path, message, is_fatal) for message, is_fatal in mismatches.items())

    def _check_read(self, pin: Pin, key: str, read: VerifyConfig | PreviewConfig) -> Iterator[ConfigIssue]:
        definitions = self._connections[pin.server].definitions
        if definitions is None:
            return
        key_path = (*_get_key_path(pin.server, pin.tool), key)
        if read.call not in definitions:
            hint = suggest_name(read.call, definitions)
            yield ConfigIssue((*key_path, "call"), f"The server has no tool `{read.call}`.{hint}")
            return
        schema = definitions[read.call]["inputSchema"]
        declared = schema.get("properties", read.arguments) or ()
        for name in read.arguments:
            if name not in declared:
                message = f"{read.call} has no argument `{name}`.{suggest_name(name, declared)}"
                yield ConfigIssue((*key_path, "arguments"), message)
        for name in schema.get("required") or ():
            if name not in read.arguments:
                yield ConfigIssue((*key_path, "arguments"), f"{read.call} requires the argument `{name}`.")

    def _check_shared_rules(self) -> Iterator[ConfigIssue]:
        """A rule that applies to no tool has probably misspelt an argument."""
        if any(connection.definitions is None for connection in self._connections.values()):
            return
        definitions = [pin.definition for pin in self.pins.values()]
        applied = {index for definition in definitions for index in self.config.select_rules(definition)}
        fields = {name for definition in definitions for name in definition["inputSchema"].get("properties") or ()}
        for index, rule in enumerate(self.config.rules):
            if index not in applied:
                names = sorted(rule.require.get_required_fields("args"))
                hint = "".join(suggest_name(name, fields) for name in names if name not in fields)
                message = f"No tool has {' and '.join(f'the argument `{name}`' for name in names)}.{hint}"
                yield ConfigIssue(("rules", index, "require"), message, is_fatal=True)

    def _check_after(self, pin: Pin) -> Iterator[ConfigIssue]:
        for name in self.get_tool_config(pin).after or ():
            known_names = {known for other in self.pins.values() for known in (other.tool, other.served_as)}
            if name not in known_names:
                key_path = (*_get_key_path(pin.server, pin.tool), "after")
                yield ConfigIssue(key_path, f"There is no tool `{name}`.{suggest_name(name, known_names)}")
