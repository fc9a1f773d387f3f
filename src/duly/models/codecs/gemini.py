"""Gemini's Interactions API. Requests set `store: false` and contain the whole conversation."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from duly.actions.types import make_sent_name
from duly.models.codecs import base
from duly.models.codecs.base import BlockAssembler, ReplyBuilder, Target, ToolCatalog, decode_block
from duly.models.errors import ProviderError
from duly.models.types import Finish, Message, Part, Request, Usage

PATH = "/interactions"
HEADERS: Mapping[str, str] = frozendict()
DIALECT = "gemini"

# Gemini rejects a call without a signature. This is Google's placeholder for a call made by another model.
PLACEHOLDER_SIGNATURE = frozendict(signature="skip_thought_signature_validator")
FINISH_REASONS: Mapping[str, Finish] = frozendict(
    {
        **dict.fromkeys(("completed", "requires_action"), "stop"),
        **dict.fromkeys(("incomplete", "budget_exceeded", "requires_continuation"), "length"),
    }
)


def encode_request(target: Target, request: Request, catalog: ToolCatalog) -> bytes:
    options, can_force_call = target.options, target.provider.supports_forced_call
    generation_config = {
        "tool_choice": "any" if request.required and catalog.entries and can_force_call else None,
        "stream_function_call_arguments": (request.stream and request.required) or None,
        **target.get_sampling_fields(),
        "max_output_tokens": options.get("max_tokens"),
        "thinking_level": options.get("reasoning_effort"),
    }
    fields = {
        "model": target.model.removeprefix("models/"),
        "store": False,
        "tools": base.encode_tools(catalog, _encode_tools),
        "system_instruction": base.build_system_prompt(request, can_force_call) or None,
        "input": base.encode_messages(target, request, _encode_steps),
        "generation_config": base.omit_none(generation_config) or None,
        "stream": request.stream or None,
    }
    return base.encode_body(target, fields)


def _encode_tools(catalog: ToolCatalog) -> list[Any]:
    return [
        base.omit_none({"type": "function", **function, "strict": None})
        for function in base.build_function_definitions(catalog)
    ]


def _encode_steps(target: Target, message: Message) -> list[Any]:
    if message.role == "tool":
        result = {"name": make_sent_name(message.name) if message.name else None, "is_error": message.is_error or None}
        output = [_encode_part(part) for part in message.parts if part] if message.media else message.text
        return [{"type": "function_result", "call_id": message.call_id, "result": output, **base.omit_none(result)}]
    step_type = "user_input" if message.role == "user" else "model_output"
    content_steps = (
        [{"type": step_type, "content": [_encode_part(part) for part in message.parts]}] if message.parts else []
    )
    calls = [_encode_call(call.id, call.name, call.arguments) | PLACEHOLDER_SIGNATURE for call in message.calls]
    return content_steps + calls


def _encode_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {
        "type": "function_call",
        "id": id,
        "name": make_sent_name(name),
        "arguments": Raw(base.sanitize_arguments(arguments)),
    }


def _encode_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"data": data} if (data := part.base64) else {"uri": part.url}
    return {"type": "image" if part.is_image else "document", "mime_type": part.media_type, **source}


def build_payload_items(builder: ReplyBuilder) -> list[Any]:
    steps = builder.encode_items(_encode_call)
    for step in steps:
        if "text" in step:  # accumulated from stream deltas
            step["content"] = [*(step.get("content") or ()), _encode_part(step.pop("text"))]
    return [step for step in steps if step["type"] != "thought" or step.get("signature")]  # unsigned: HTTP 400


class UsagePayload(Struct):
    total_input_tokens: int | None = None
    total_output_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_thought_tokens: int | None = None

    def to_usage(self) -> Usage:
        """Gemini's `total_output_tokens` excludes thought tokens."""
        thought_tokens = self.total_thought_tokens or 0
        output_tokens = (self.total_output_tokens or 0) + thought_tokens
        return Usage(self.total_input_tokens or 0, output_tokens, self.total_cached_tokens or 0, thought_tokens)


class Interaction(Struct):
    status: str = "failed"
    steps: list[dict[str, Raw]] | None = None
    usage: UsagePayload | None = None


class StepDelta(Struct, gc=False):
    type: str = ""
    text: str = ""
    arguments: Any = None
    signature: str | None = None
    content: Any = None


class Event(Struct, gc=False):
    event_type: str = "error"
    index: int = 0
    delta: StepDelta | None = None
    step: dict[str, Raw] | None = None
    interaction: Interaction | None = None
    status: str = ""
    usage: UsagePayload | None = None


_parse_interaction = msgspec.json.Decoder(Interaction).decode
_parse_event = msgspec.json.Decoder(Event).decode


def decode_response(body: bytes, builder: ReplyBuilder) -> None:
    interaction = _parse_interaction(body)
    _decode_status(interaction.status, interaction.usage, body, builder)
    for step in interaction.steps or ():
        _open_step(step, builder)


def _decode_status(status: str, usage: UsagePayload | None, data: bytes, builder: ReplyBuilder) -> None:
    if status == "failed":
        raise ProviderError(data)
    builder.finish = FINISH_REASONS.get(status, "interrupted")
    if usage:
        builder.usage = usage.to_usage()


def _open_step(fields: dict[str, Raw], builder: ReplyBuilder) -> Any:
    step = decode_block(fields, "arguments")
    if step["type"] == "function_call":
        builder.needs_payload |= bool(step.get("signature"))
        builder.items.append(builder.open_call(step.get("id") or "", step["name"], step.pop("arguments", ""), step))
        return builder.items[-1]
    if step.get("error"):
        raise ProviderError(base.encode_payload(step["error"]))
    if step["type"] in ("thought", "model_output"):  # other step types echo the input
        builder.items.append(step)
        builder.needs_payload |= bool(step.get("signature"))
    for part in step.get("content") or () if step["type"] == "model_output" else ():
        builder.append_text(part.get("text", ""))
    return step


class Decoder:
    """The `StreamDecoder` of this API."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.blocks = BlockAssembler(builder)

    def decode_event(self, data: bytes) -> int:
        event, builder = _parse_event(data), self.builder
        if event.event_type == "step.delta" and event.delta:
            delta = event.delta
            self._decode_delta(event.index, delta)
            return len(data if delta.content else delta.text or delta.arguments or delta.signature or "")
        if event.event_type == "step.start" and event.step:
            self.blocks.open_block(event.index, _open_step(event.step, builder))
            return len(data)
        if event.event_type == "step.stop":
            self.blocks.close_block(event.index)
        elif event.event_type == "interaction.completed" and event.interaction:
            _decode_status(event.interaction.status, event.interaction.usage, data, builder)
            builder.has_final_event = True
        elif event.event_type == "interaction.status_update":
            _decode_status(event.status, event.usage, data, builder)
        elif event.event_type == "error":
            raise ProviderError(data)
        return 0

    def _decode_delta(self, index: int, delta: StepDelta) -> None:
        if delta.type == "arguments_delta" and delta.arguments:
            self.blocks.append_arguments(index, delta.arguments)
        elif delta.type == "text":
            self.builder.append_text(delta.text)
            self.blocks.append_to_field(index, "text", delta.text)
        elif delta.type == "thought_signature" and delta.signature:
            self.builder.needs_payload = True
            self.blocks.get_fields(index)["signature"] = delta.signature
        elif delta.type == "thought_summary" and delta.content:
            self.blocks.get_fields(index).setdefault("summary", []).append(delta.content)

    def finish_stream(self) -> None:
        self.blocks.finish_blocks()
