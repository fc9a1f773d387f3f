"""A runtime's tools as MCP tool definitions, and its outcomes as MCP results."""

import json
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter
from pydantic.errors import PydanticUserError

from duly.core import TAKEN_STATUSES, Outcome, Problem
from duly.core.media import Media
from duly.core.serialization import decode_json, format_json, to_json_values
from duly.mcp.client.results import Predicate, compile_output_schema
from duly.mcp.context import JsonObject, RelayContext
from duly.runtime import Runtime
from duly.tools import Tool

STATUS_ADVICE = frozendict(
    pending="Nothing has run yet. Tell the user that the call is pending. To get its result, repeat the call later.",
    accepted="It is in progress and may still fail. Do not send it again, and do not report it as completed.",
    unknown="It may have taken effect. Do not try another way. To get its result, repeat the call later.",
)
REPEATED_WRITE_ADVICE = (
    "Unless this client names its requests, the call can be made again ten minutes after the earlier one. "
    "Tell the user."
)
REPLAY_NOTE = (
    "This call was not run again: it is identical to an earlier call, and this is the result of that earlier call. "
    "It has had no effect on anything that has changed since."
)

_STRING = {"type": "string"}
SUMMARY_PROPERTIES: JsonObject = {
    "note": _STRING,
    "status": {"enum": ["rejected", "pending", "accepted", "success", "failure", "unknown"]},
    "operation_id": _STRING,
    "errors": {
        "type": "array",
        "items": {"type": "object", "properties": {"code": _STRING, "message": _STRING, "path": _STRING}},
    },
    "retryable": {"type": "boolean"},
    "partial": {"description": "The part of a failed write that did take effect."},
    "preview": {"description": "What a pending call will do if it is approved."},
    "verified_at": _STRING,
    "replayed": {"type": "boolean", "description": "This is an earlier call's outcome. Nothing ran again."},
    "advice": _STRING,
}


class ToolSet:
    """The tools that a service serves.

    Attributes:
        runtime: The runtime that executes their calls.
        definitions: Their definitions for `tools/list`, by name.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.definitions = {name: self.build_definition(tool) for name, tool in runtime.tools.items()}
        self._output_validators: dict[str, Predicate | None] = {}

    def build_definition(self, tool: Tool[..., Any]) -> JsonObject:
        return describe_tool(tool) | {"outputSchema": _build_outcome_schema(tool.returns)}

    def build_result(self, outcome: Outcome, relay: RelayContext) -> JsonObject:
        """Convert an outcome to the result of `tools/call`."""
        summary = summarize_outcome(outcome)
        if outcome.status not in TAKEN_STATUSES or outcome.value is None:
            return build_summary_result(summary)
        text, attachments = outcome.split_media()
        result = build_summary_result(summary | {"value": decode_json(text)})
        result["content"] += map(_build_media_block, attachments)
        # A write that `verify` confirmed may have returned any value, and a client raises on a schema mismatch.
        is_valid = self._get_output_validator(outcome.action)
        if is_valid and not is_valid(result["structuredContent"]):
            result["structuredContent"] = summary
        return result

    def describe_missing_tool(self, name: str, available_names: list[str]) -> Problem:
        """Return the error for a call of a tool that is not in this set."""
        return Problem(
            "unknown_action", f"There is no tool {name[:100]!r}. The tools are: {', '.join(available_names)}."
        )

    def _get_output_validator(self, name: str) -> Predicate | None:
        if name not in self._output_validators:
            self._output_validators[name] = compile_output_schema(self.definitions[name]["outputSchema"])
        return self._output_validators[name]


def describe_tool(tool: Tool[..., Any]) -> JsonObject:
    """Return a tool's name, description, input schema, and the hints that follow from its declaration."""
    hints = {
        "readOnlyHint": not tool.writes,
        "destructiveHint": tool.writes,
        "idempotentHint": not tool.writes or tool.options.idempotent or bool(tool.options.once_per),
    }
    schema = _to_object_schema(tool.action.schema)
    return {"name": tool.name, "description": tool.action.description, "inputSchema": schema, "annotations": hints}


def summarize_outcome(outcome: Outcome) -> JsonObject:
    """Return the fields that a client receives. Evidence is omitted: `verify` may read what the caller may not."""
    is_repeated_write = any(error.code == "repeated_write" for error in outcome.errors)
    summary = {
        "note": outcome.replayed and REPLAY_NOTE,
        "status": outcome.status,
        "operation_id": outcome.operation_id,
        "errors": [{"code": error.code, "message": error.message, "path": error.path} for error in outcome.errors],
        "retryable": outcome.retryable,
        "partial": outcome.partial and to_json_values(outcome.partial),
        "preview": outcome.status == "pending" and to_json_values(outcome.preview),
        "verified_at": outcome.verified_at and outcome.verified_at.isoformat(),
        "replayed": outcome.replayed,
        "advice": REPEATED_WRITE_ADVICE if is_repeated_write else STATUS_ADVICE.get(outcome.status),
    }
    return {name: value for name, value in summary.items() if value}


def build_summary_result(summary: JsonObject) -> JsonObject:
    """Return a result that holds `summary` as structured content and as text. It is an error unless it was taken."""
    content = [{"type": "text", "text": format_json(summary)}]
    return {"content": content, "structuredContent": summary, "isError": summary["status"] not in TAKEN_STATUSES}


def _build_media_block(media: Media) -> JsonObject:
    mime_type = {"mimeType": media.media_type}
    if media.base64 is None:
        return {"type": "resource_link", "uri": media.url, "name": media.name or media.url, **mime_type}
    if media.is_image:
        return {"type": "image", "data": media.base64, **mime_type}
    uri = f"attachment:{quote(media.name or 'document.pdf')}"
    return {"type": "resource", "resource": {"uri": uri, "blob": media.base64, **mime_type}}


def _to_object_schema(schema: JsonObject) -> JsonObject:
    """Set the type to `object`, and convert each Decimal to a float, since the SDK would write it as a string."""
    return {**json.loads(format_json(schema)), "type": "object"}


def _build_outcome_schema(return_annotation: Any) -> JsonObject:
    """`value` is optional: a write that is verified after its result was lost has none."""
    try:
        value_schema = TypeAdapter(return_annotation).json_schema(mode="serialization")
    except PydanticUserError:
        value_schema = {}
    definitions = {"$defs": value_schema.pop("$defs")} if "$defs" in value_schema else {}
    properties = SUMMARY_PROPERTIES | {"value": value_schema}
    return _to_object_schema({"properties": properties, "required": ["status"], **definitions})
