"""Calls to an upstream tool, and the classification of its errors.

`Fail` means that the tool certainly had no effect. Every other error is `Doubt`, which makes a write `unknown`.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError

from duly.core import Doubt, Fail
from duly.core.serialization import format_json
from duly.mcp.client.connection import Connection, DefinitionChangedError, RequestRefusedError, ServerUnavailableError
from duly.mcp.client.definitions import compute_fingerprint, get_original_arguments
from duly.mcp.client.results import (
    Predicate,
    compile_output_schema,
    get_additional_blocks,
    get_payload,
    get_text,
    parse_text,
)
from duly.mcp.context import RELAY_CONTEXT, JsonObject, RelayContext
from duly.tools import Context, Tool
from duly.tools.invocation import describe_error_result, resembles_error

logger = logging.getLogger("duly")

MAX_MESSAGE_LENGTH = 2000
HOOK_CALL_TIMEOUT_SECONDS = 60


@dataclass
class RemoteTool:
    """One tool of an upstream server.

    Attributes:
        connection: The connection to its server.
        definition: Its definition when it was declared. A call fails if the server has changed it since.
        is_write: Whether it is declared as a write.
        key_argument: The argument that receives the idempotency key.
        is_failure: Given the call's context and the payload of an `isError` result, whether the tool had no effect.
    """

    connection: Connection
    definition: JsonObject
    is_write: bool = False
    key_argument: str | None = None
    is_failure: Callable[[Context[Any], Any], bool] | None = None

    def __post_init__(self) -> None:
        self._fingerprint = compute_fingerprint(self.definition)

    async def call_as_tool(self, tool: Tool[..., Any], ctx: Context[Any]) -> JsonObject:
        """Run the call in `ctx` as the body of the declared `tool`, and return the server's result unchanged."""
        relay = RELAY_CONTEXT.get()
        if relay and relay.principal != ctx.principal:
            relay = None  # a call may first resend the unknown write of another principal
        arguments = get_original_arguments(ctx.arguments) | ({self.key_argument: ctx.key} if self.key_argument else {})
        result = await self._call_and_classify(arguments, relay, self.is_failure and partial(self.is_failure, ctx))
        if self.is_write and not (tool.verifier or tool.options.is_error):
            _raise_for_unflagged_error(result)
        return result

    async def call_from_hook(self, arguments: JsonObject) -> JsonObject:
        """Call the tool for a hook. It never raises `Fail`, which from `verify` would mean that the write failed."""
        try:
            async with asyncio.timeout(HOOK_CALL_TIMEOUT_SECONDS):
                return await self._call_and_classify(arguments, None, None)
        except Fail as error:
            raise Doubt(error.code, error.message) from None

    async def _call_and_classify(
        self, arguments: JsonObject, relay: RelayContext | None, is_failure: Predicate | None
    ) -> JsonObject:
        result = await self._send_call(arguments, relay)
        if result.get("resultType") == "input_required":
            if relay and relay.client_capabilities is not None:
                relay.passthrough = result
            raise Doubt("input_required", "The server requested input, which cannot be provided for this call.")
        if relay:
            relay.result = result
        if result.get("isError"):
            raise self._classify_error_result(result, relay, is_failure)
        if self._is_valid_output and not self._is_valid_output(result.get("structuredContent")):
            raise Doubt("invalid_result", "The tool's result does not match its output schema.")
        return result

    async def _send_call(self, arguments: JsonObject, relay: RelayContext | None) -> JsonObject:
        if self.connection.address.url and _contains_decimal(arguments):
            raise Fail("too_precise", "A number has too many digits to be sent to the server. Use at most 15.")
        try:
            return await self.connection.call_tool(self.definition["name"], arguments, self._fingerprint, relay)
        except ServerUnavailableError as error:
            logger.warning("%s", error)
            raise _convert_unavailable_error(error) from None
        except DefinitionChangedError:
            raise Fail("definition_changed", "The server has changed or removed this tool. Nothing was sent.") from None
        except MCPError as error:
            if relay and not self.is_write and _is_client_error(error, relay):
                relay.passthrough = error
            if error.code == types.INVALID_PARAMS:  # some servers use it for their own result, after the effect
                return {"isError": True, "content": [{"type": "text", "text": error.message}]}
            message = f"The server returned no result: {error.message[:MAX_MESSAGE_LENGTH].rstrip('.')}."
            if self.is_write:
                raise Doubt("server_error", message) from None
            raise Fail("server_error", message, retryable=True) from None

    def _classify_error_result(
        self, result: JsonObject, relay: RelayContext | None, is_failure: Predicate | None
    ) -> Fail | Doubt:
        blocks, texts = result["content"], [get_text(result)]
        if "structuredContent" in result and (not blocks or get_additional_blocks(result)):
            texts.append(format_json(result["structuredContent"]))
            blocks = [*blocks, {"type": "text", "text": texts[-1]}]
        if relay:
            relay.error_content = blocks
        message = "\n".join(text[:MAX_MESSAGE_LENGTH] for text in texts if text) or "The server reported an error."
        try:
            if is_failure and is_failure(get_payload(result)):
                return Fail("tool_error", message)
        except Exception as error:
            logger.warning(
                "%s: `failed` raised %s, and counts as false.", self.definition["name"], type(error).__name__
            )
        # The runtime appends a sentence to the message of an unknown write.
        return Doubt("tool_error", f"{message}." if self.is_write and message[-1] not in ".!?\n" else message)

    @cached_property
    def _is_valid_output(self) -> Predicate | None:
        return compile_output_schema(self.definition.get("outputSchema"))


def _convert_unavailable_error(error: ServerUnavailableError) -> Fail:
    if not isinstance(error, RequestRefusedError):
        return Fail("server_unavailable", "The server cannot be reached. Nothing was sent.", retryable=True)
    if error.is_rate_limit:
        return Fail("rate_limited", "The server is rate limiting calls. The tool did not run.", retryable=True)
    return Fail("server_unauthorized", "The server refused the credentials. The tool did not run.")


def _raise_for_unflagged_error(result: JsonObject) -> None:
    """Apply the default error test to a result, since many servers report an error without `isError`."""
    payload = get_payload(result)
    if isinstance(payload, dict) and payload.keys() == {"result"}:  # the Python SDK's wrapper for a non-object
        payload = parse_text(wrapped) if isinstance(wrapped := payload["result"], str) else wrapped
    for value in (payload, get_text(result)):
        if resembles_error(value):
            raise Doubt("error_result", describe_error_result(value))


def _is_client_error(error: MCPError, relay: RelayContext) -> bool:
    """Whether `error` concerns the client's capabilities or input responses, and not the call."""
    rejects_responses = error.code == types.INVALID_PARAMS and bool(relay.input_responses)
    return rejects_responses or error.code == types.MISSING_REQUIRED_CLIENT_CAPABILITY


def _contains_decimal(value: Any) -> bool:
    """The SDK's HTTP transport would send a Decimal as a string. Only a number that no float can hold is a Decimal."""
    if isinstance(value, dict | list):
        return any(map(_contains_decimal, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Decimal)
