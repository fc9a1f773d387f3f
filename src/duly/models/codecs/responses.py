"""OpenAI's Responses API. Requests set `store: false` and contain the whole conversation."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import Struct

from duly.actions.types import make_sent_name
from duly.models.codecs import base
from duly.models.codecs.base import CallBuilder, ReplyBuilder, Target, ToolCatalog
from duly.models.errors import ProviderError
from duly.models.types import Message, Part, Request, Usage

PATH = "/responses"
HEADERS: Mapping[str, str] = frozendict()
DIALECT = "openai"


def encode_request(target: Target, request: Request, catalog: ToolCatalog) -> bytes:
    options, can_force_call = target.options, target.provider.supports_forced_call
    effort = options.get("reasoning_effort")
    fields = {
        "model": target.model,
        "store": False,
        **target.get_sampling_fields(),
        "max_output_tokens": options.get("max_tokens"),
        "reasoning": {"effort": effort} if effort else None,
        "tools": base.encode_tools(catalog, _encode_tools),
        "tool_choice": "required" if request.required and catalog.entries and can_force_call else None,
        "instructions": base.build_system_prompt(request, can_force_call) or None,
        "input": base.encode_messages(target, request, _encode_message),
        "stream": request.stream or None,
    }
    return base.encode_body(target, fields)


def _encode_tools(catalog: ToolCatalog) -> list[Any]:
    return [{"type": "function", **function} for function in base.build_function_definitions(catalog)]


def _encode_message(target: Target, message: Message) -> list[Any]:
    if message.role == "tool":
        output = [_encode_part(part) for part in message.parts if part] if message.media else message.text
        return [
            {"type": "function_call_output", "call_id": target.normalize_call_id(message.call_id), "output": output}
        ]
    if message.role == "user" and not isinstance(message.content, str):
        return [{"role": "user", "content": [_encode_part(part) for part in message.content]}]
    calls = [_encode_call(target.normalize_call_id(call.id), call.name, call.arguments) for call in message.calls]
    return [{"role": message.role, "content": message.text}, *calls] if message.text or not calls else calls


def _encode_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {
        "type": "function_call",
        "call_id": id,
        "name": make_sent_name(name),
        "arguments": base.sanitize_arguments(arguments),
    }


def _encode_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.base64 is None:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": part.url}


def build_payload_items(builder: ReplyBuilder) -> list[Any]:
    return builder.encode_items(_encode_call)


class Details(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class UsagePayload(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None

    def to_usage(self) -> Usage:
        details = self.input_tokens_details or Details()
        return Usage(
            self.input_tokens,
            self.output_tokens,
            details.cached_tokens or 0,
            (self.output_tokens_details or Details()).reasoning_tokens or 0,
            cache_write_tokens=details.cache_write_tokens or 0,
        )


class ResponsePayload(Struct):
    output: list[dict[str, Any]] | None = None
    status: str | None = None
    incomplete_details: Details | None = None
    usage: UsagePayload | None = None
    error: Any = None


class Event(Struct, gc=False):
    type: str = "error"
    output_index: int = 0
    delta: Any = None
    item: dict[str, Any] | None = None
    response: ResponsePayload | None = None


_parse_response = msgspec.json.Decoder(ResponsePayload).decode
_parse_event = msgspec.json.Decoder(Event).decode


def decode_response(body: bytes, builder: ReplyBuilder) -> None:
    response = _parse_response(body)
    if response.output is None:
        raise ProviderError(body)
    _decode_output(response, response.output, builder)


def _decode_output(response: ResponsePayload, output: list[dict[str, Any]], builder: ReplyBuilder) -> None:
    if response.error or response.status == "failed":
        raise ProviderError(base.encode_payload(response.error or "the response failed"))
    reason = (response.incomplete_details or Details()).reason
    if response.status in ("completed", None):
        builder.finish = "stop"
    elif reason == "max_output_tokens":
        builder.finish = "length"
    elif reason == "content_filter":
        builder.refusal = base.CONTENT_FILTER_REASON
    for item in output:
        _decode_item(item, builder)
    if response.usage:
        builder.usage = response.usage.to_usage()


def _decode_item(item: dict[str, Any], builder: ReplyBuilder) -> None:
    if item.get("status") == "incomplete":
        builder.mark_unreliable()
    if item["type"] == "function_call":
        builder.items.append(builder.open_call(item.get("call_id") or "", item["name"], item["arguments"], item))
        return
    builder.items.append(item)
    builder.needs_payload |= item["type"] == "reasoning" or bool(item.get("phase"))
    for part in item["content"] if item["type"] == "message" else ():
        if part["type"] == "refusal":
            builder.refusal = part["refusal"]
        elif part["type"] == "output_text":
            builder.append_text(part["text"])


class Decoder:
    """The `StreamDecoder` of this API. Deltas are only for display: the final event contains the whole response."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.calls: dict[int, CallBuilder] = {}
        self.completed_items: list[tuple[int, dict[str, Any]]] = []

    def decode_event(self, data: bytes) -> int:
        event, builder = _parse_event(data), self.builder
        if event.type == "response.function_call_arguments.delta":
            builder.append_arguments(self.calls[event.output_index], event.delta)
        elif event.type == "response.output_text.delta":
            builder.append_text(event.delta)
        elif event.type == "response.output_item.added" and event.item and event.item["type"] == "function_call":
            self.calls[event.output_index] = builder.open_call(event.item.get("call_id") or "", event.item["name"])
        elif event.type == "response.output_item.done" and event.item:
            self.completed_items.append((event.output_index, event.item))
        elif event.type in ("response.completed", "response.incomplete", "response.failed") and event.response:
            pending_deltas, builder.deltas, builder.text_chunks, builder.calls = builder.deltas, [], [], []
            output = event.response.output or [item for _, item in sorted(self.completed_items, key=itemgetter(0))]
            _decode_output(event.response, output, builder)
            builder.deltas, builder.has_final_event = pending_deltas, True
        elif event.type == "error":
            raise ProviderError(data)
        return len(data if event.item else event.delta or "")

    def finish_stream(self) -> None:
        """Do nothing: the final event has completed the reply."""
