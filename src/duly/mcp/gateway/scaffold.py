"""`duly gateway init`: generates a configuration file from a client's settings, a URL or a command."""

import asyncio
import json
import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from duly.mcp.client.address import ServerAddress
from duly.mcp.client.connection import Connection, ServerUnavailableError
from duly.mcp.context import JsonObject
from duly.web.config import (
    ConfigError,
    KeyPath,
    expand_variables,
    format_error,
    format_toml_key,
    format_toml_string,
    format_validation_errors,
    get_paste_hint,
    read_config_text,
)

FILE_HEADER = """\
# What duly allows an MCP client to do with these servers. Review it, then run `duly gateway check`.
#
# A tool with no `effect` is a write, and each call of it requires approval. Declare each tool:
#
#   effect = "read"                    it has no side effects: calls are forwarded
#   effect = "write"                   calls are recorded and run once; add `approval` to hold some or all
#   idempotent = true                  repeating a call has no further effect, so identical calls always run
#   hidden = true                      the client never sees it
#
# Then add what you need. Expressions are CEL over args, principal, key and result:
#
#   rules = [{ require = "args.amount <= 10000", code = "too_large", message = "Refunds stop at 10,000." }]
#   approval = "args.amount > 500"
#   resource = "order:{order_id}"      writes to one resource run one at a time
#   failed = 'result.contains("not found")'      an error that proves that the tool had no effect
#   verify = { call = "get_order", arguments = { order_id = "args.order_id" }, expect = "result.refunded" }"""

OBSERVE_SETTING = """
# Every valid call runs, and `duly decisions` lists those that this file would have stopped. To enforce it, remove:
mode = "observe\""""

SERVER_LIST_KEY_PATHS = (("mcpServers",), ("servers",), ("mcp", "servers"), ("context_servers",))

# Editors allow comments and trailing commas in JSON. Strings are matched too, so that their content is left intact.
_JSON_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
JSON_COMMENT = re.compile(_JSON_STRING + r"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
TRAILING_COMMA = re.compile(_JSON_STRING + r"|,(?=\s*[\]}])")
EDITOR_VARIABLE = re.compile(r"\$\{(?:env|input):([^{}]+)\}")

SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth|credential|\bpin\b", re.IGNORECASE)
URL_SECRET = re.compile(r"(?<=://)([^/:@\s]*:)([^/\s]+)(?=@)|([?&][^=&#\s]+=)([^&#\s]+)")
VARIABLE_REFERENCE = re.compile(r"(?:Bearer |Basic )?\$\{[^{}]+\}")

type Addresses = dict[str, ServerAddress]
type Definitions = Mapping[str, JsonObject]


async def generate_config(
    source: Sequence[str], server_name: str | None, path: Path, trust_hints: bool, observe: bool = False
) -> list[str]:
    """List the tools of the servers in `source`, and write a configuration file for a person to review.

    Args:
        source: The path of a client's settings, a URL, or a command with its arguments.
        server_name: The name for the server of a URL or a command. By default it is derived from `source`.
        path: The file to create.
        trust_hints: Declare a tool as a read, or as idempotent, if its server's hint says so.
        observe: Start the gateway in observe mode.

    Returns:
        The lines to print.

    Raises:
        ConfigError: The client's settings are invalid, or no server responded.
    """
    addresses, notes = _parse_source(source, server_name)
    extractor = SecretExtractor()
    for name, address in addresses.items():
        if path.absolute().parent != Path.cwd() and not (address.url or address.cwd):
            address = address.model_copy(update={"cwd": str(Path.cwd())})  # the directory in which it is tested now
        addresses[name] = extractor.replace_secrets(name, address)
    tool_lists = await asyncio.gather(*(_list_tools(*server, extractor.secrets, notes) for server in addresses.items()))
    if all(tools is None for tools in tool_lists):
        raise ConfigError(path, ["The file was not written, because no server responded.", *notes])
    lines = [FILE_HEADER, *([OBSERVE_SETTING] if observe else [])]
    for (name, address), tools in zip(addresses.items(), tool_lists, strict=True):
        lines += _format_server(name, address, tools, trust_hints)
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write("\n".join(lines) + "\n")
    variables = list(extractor.secrets)
    return [
        *notes,
        f"Wrote {path} with {sum(len(tools or ()) for tools in tool_lists)} tools.",
        "Review it, then run `duly gateway check`.",
        *([f"Set these environment variables, whose values it omits: {', '.join(variables)}."] if variables else []),
        "In your client's settings, replace the servers with this:",
        *_format_client_settings(path, variables).split("\n"),
    ]


def _parse_source(source: Sequence[str], server_name: str | None) -> tuple[Addresses, list[str]]:
    first, is_single = source[0], len(source) == 1
    if is_single and re.match("https?://", first):
        return {server_name or _derive_server_name([urlsplit(first).hostname or ""]): ServerAddress(url=first)}, []
    if is_single and (re.search(r"(?i)\.jsonc?$", first) or (Path(first).is_file() and not shutil.which(first))):
        return _read_client_settings(Path(first))
    command, *args = shlex.split(first) if is_single and " " in first.strip() and not shutil.which(first) else source
    return {server_name or _derive_server_name([*args, command]): ServerAddress(command=command, args=args)}, []


def _derive_server_name(words: Sequence[str]) -> str:
    """Return `filesystem` for `-y @modelcontextprotocol/server-filesystem`."""
    word = next(word for word in (*words, "server") if not word.startswith("-") and word != "run")
    parts = re.split(r"[\W_]+", re.split(r"[.@]", Path(word).name)[0])
    return "_".join(part for part in parts if part not in ("mcp", "server") and part.isalpha()) or "main"


async def _list_tools(
    name: str, address: ServerAddress, secrets: Mapping[str, str], notes: list[str]
) -> Definitions | None:
    """Return a server's tools. If it cannot be reached, append the reason to `notes` and return None."""
    variable_errors: list[str] = []
    expanded = expand_variables(address.model_dump(), (name,), variable_errors, {**os.environ, **secrets})
    if variable_errors:
        notes += variable_errors
        return None
    connection = Connection(name, address.model_copy(update=expanded))
    try:
        await connection.get_session()
    except ServerUnavailableError as error:
        notes.append(str(error))
    finally:
        await connection.close()
    return connection.definitions


def _format_server(name: str, address: ServerAddress, tools: Definitions | None, trust_hints: bool) -> Iterator[str]:
    table_name = f"servers.{format_toml_key(name)}"
    yield f"\n[{table_name}]"
    for key, value in address.model_dump(exclude_defaults=True).items():
        yield f"{key} = {_format_toml_value(value)}"
    if tools is None:
        yield "# The server did not respond, so its tools are not listed. Each of their calls requires approval."
    for tool_name, definition in (tools or {}).items():
        yield f"\n[{table_name}.tools.{format_toml_key(tool_name)}]"
        yield from _format_tool(definition, trust_hints)


def _format_tool(definition: JsonObject, trust_hints: bool) -> Iterator[str]:
    yield from _format_comment(textwrap.shorten(definition.get("description", ""), 330, placeholder=" ..."))
    if arguments := definition["inputSchema"].get("properties"):
        yield from _format_comment(f"Arguments: {', '.join(arguments)}")
    hints = definition.get("annotations", {})
    if not hints.get("readOnlyHint"):
        yield 'effect = "write"'
        yield "approval = true"
        if hints.get("idempotentHint") and trust_hints:
            yield "idempotent = true  # from the server's hint"
        elif hints.get("idempotentHint"):
            yield "repeatable = true  # the server calls it idempotent, so an identical call runs again once approved"
    elif trust_hints:
        yield 'effect = "read"  # from the server\'s hint'
    else:
        yield '# effect = "read"  # from the server\'s hint. Uncomment this line if you trust it.'


def _format_comment(text: str) -> Iterator[str]:
    """Replace control characters, so that a line break in a server's text cannot start a setting."""
    printable_text = "".join(char if char.isprintable() else " " for char in text)
    return (f"# {line}" for line in textwrap.wrap(printable_text, 116))


def _format_toml_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{format_toml_key(key)} = {_format_toml_value(item)}" for key, item in value.items())
        return "{ " + ", ".join(pairs) + " }"
    return f"[{', '.join(map(_format_toml_value, value))}]" if isinstance(value, list) else format_toml_string(value)


def _format_client_settings(config_path: Path, variables: list[str]) -> str:
    """Use absolute paths, since a client has neither this PATH nor this working directory."""
    args = ["-m", "duly", "gateway", "--config", str(config_path.absolute())]
    entry: JsonObject = {"command": sys.executable, "args": args}
    if variables:
        entry["env"] = dict.fromkeys(variables, "...")
    return json.dumps({"mcpServers": {"duly": entry}}, indent=2)


def _read_client_settings(path: Path) -> tuple[Addresses, list[str]]:
    """Return the servers in an MCP client's settings, and a note for each one that is skipped."""
    if not path.exists():
        raise ConfigError(path, ["The file does not exist."])
    key_path, entries = _find_server_entries(_parse_json_with_comments(path))
    if not entries:
        raise ConfigError(path, ['The file lists no servers under "mcpServers" or "servers".'])
    addresses, notes, errors = {}, [], []
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            errors.append(format_error((*key_path, name), 'This must be an object with a "command" or a "url".'))
        elif reason := _get_skip_reason(entry):
            notes.append(f"{name} is skipped: {reason}.")
        else:
            try:
                addresses[name] = _convert_entry(entry)
            except ValidationError as error:
                errors += format_validation_errors((*key_path, name), error)
    if errors or not addresses:
        raise ConfigError(path, errors or notes)
    return addresses, notes


def _parse_json_with_comments(path: Path) -> Any:
    def blank_unless_string(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"\S", " ", match[0])  # preserves line and column numbers

    text = TRAILING_COMMA.sub(blank_unless_string, JSON_COMMENT.sub(blank_unless_string, read_config_text(path)))
    try:
        return json.loads(text, object_pairs_hook=_reject_conflicting_keys, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        hint = r" In JSON a backslash is written \\." if "escape" in str(error) else get_paste_hint(text)
        if text.lstrip().startswith('"'):
            hint = " It appears to be a fragment: enclose it in { and }."
        elif not hint and not text.lstrip().startswith(("{", "[")):
            hint = " If it is a server, give the command that runs it, as in `duly gateway init -- python server.py`."
        raise ConfigError(path, [f"The file is not valid JSON: {error}.{hint}"]) from None


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    members: JsonObject = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} occurs twice, with different values")
    return members


def _find_server_entries(settings: Any) -> tuple[KeyPath, JsonObject]:
    for key_path in SERVER_LIST_KEY_PATHS:
        value = settings
        for key in key_path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, dict):
            return key_path, value
    return (), {}


def _get_skip_reason(entry: JsonObject) -> str | None:
    if entry.get("disabled") is True or entry.get("enabled") is False:
        return "it is disabled"
    if "sse" in (entry.get("type"), entry.get("transport")):
        return "it uses the deprecated SSE transport, and the gateway supports only stdio and Streamable HTTP"
    if re.search(r"\bduly(\.exe)?'\W+gateway'", f"{entry.get('command')!r} {entry.get('args')}"):
        return "it is already a duly gateway"
    return None


def _convert_entry(entry: JsonObject) -> ServerAddress:
    keys = ("command", "args", "env", "cwd") if entry.get("command") else ("headers",)
    fields = {"url": entry.get("url") or entry.get("serverUrl") or entry.get("httpUrl")}
    fields |= {key: entry.get(key) for key in keys}
    return ServerAddress.model_validate({key: _convert_value(value) for key, value in fields.items() if value})


def _convert_value(value: Any) -> Any:
    """Convert scalars to the strings that a process receives, and an editor's variables to the gateway's syntax."""
    match value:
        case dict():
            return {key: _convert_value(item) for key, item in value.items() if item is not None}
        case list():
            return [_convert_value(item) for item in value]
        case bool():
            return json.dumps(value)
        case str():
            return EDITOR_VARIABLE.sub(lambda match: "${" + re.sub(r"\W", "_", match[1]) + "}", value)
    return value


class SecretExtractor:
    """Replaces possible secrets in server addresses with `${VARIABLE}`. `secrets` maps each variable to its value."""

    def __init__(self) -> None:
        self.secrets: dict[str, str] = {}

    def replace_secrets(self, server: str, address: ServerAddress) -> ServerAddress:
        argument_pairs = zip(["", *address.args], address.args, strict=False)
        fields = {
            "env": {name: self._replace_setting(name, name, value) for name, value in address.env.items()},
            "headers": {
                name: self._replace_setting(f"{server}_{name}", name, value) for name, value in address.headers.items()
            },
            "args": [self._replace_in_argument(server, previous, argument) for previous, argument in argument_pairs],
            "url": address.url and self._replace_in_url(server, address.url),
        }
        return address.model_copy(update=fields)

    def _replace_setting(self, variable: str, name: str, value: str) -> str:
        """A setting of any name may be a secret, so only paths, booleans and short numbers are kept."""
        is_path = (value.count("/") > 1 and PurePosixPath(value).is_absolute()) or PureWindowsPath(value).is_absolute()
        is_harmless = is_path or re.fullmatch(r"true|false|\d{0,5}", value, re.IGNORECASE)
        return value if is_harmless and not SECRET_NAME.search(name) else self._store_secret(variable, value)

    def _replace_in_argument(self, server: str, previous: str, argument: str) -> str:
        assignment = re.fullmatch(r"([\w-]+)(=|: ?)(?!//)(.+)", argument)
        if assignment and SECRET_NAME.search(assignment[1]):
            name, separator, value = assignment.groups()
            return name + separator + self._store_secret(f"{server}_{name.lstrip('-')}", value)
        if re.fullmatch(r"-[\w-]+", previous) and SECRET_NAME.search(previous) and not argument.startswith("-"):
            return self._store_secret(f"{server}_{previous.lstrip('-')}", argument)
        return self._replace_in_url(server, argument) if "://" in argument else argument

    def _replace_in_url(self, server: str, url: str) -> str:
        def replace_match(match: re.Match[str]) -> str:
            name = "password" if match[1] else match[3].strip("?&=")
            return (match[1] or match[3]) + self._store_secret(f"{server}_{name}", match[2] or match[4])

        return URL_SECRET.sub(replace_match, url)

    def _store_secret(self, name: str, value: str) -> str:
        """Store `value` under a variable derived from `name`, and return the reference to that variable."""
        if VARIABLE_REFERENCE.fullmatch(value):
            return value
        variable = re.sub(r"^(?=\d)|[^A-Z0-9_]", "_", name.upper())
        if variable in ("PATH", "HOME"):  # the gateway needs its own values of these
            variable = f"SERVER_{variable}"
        while self.secrets.setdefault(variable, value) != value:
            variable += "_"
        return f"${{{variable}}}"
