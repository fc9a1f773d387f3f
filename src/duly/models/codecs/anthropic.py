"""Anthropic's Messages API."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from duly.actions.types import make_sent_name
from duly.models.codecs import base
from duly.models.codecs.base import BlockAssembler, ReplyBuilder, Target, ToolCatalog, decode_block
from duly.models.errors import ProviderError
from duly.models.types import Finish, Message, Part, Request, Usage

PATH = "/messages"
API_VERSION = "2026-10-21"
HEADERS: Mapping[str, str] = frozendict({"anthropic-version": API_VERSION})
DIALECT = "anthropic"

DEFAULT_MAX_TOKENS = base.MAX_UNSTREAMED_TOKENS  # the API requires `max_tokens`
MIN_CACHEABLE_BYTES = 1024  # no model caches a prefix of fewer than 512 tokens
BLANK_MESSAGE_TEXT = "(empty message)"
FINISH_REASONS: Mapping[str, Finish] = frozendict(
    {
        **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "stop"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    }
)


def encode_request(target: Target, request: Request, catalog: ToolCatalog) -> bytes:
    options, uses_format = target.options, _uses_output_format(request, catalog)
    system_prompt, output_config = (
        base.build_system_prompt(request, uses_format),
        base.omit_none({"effort": options.get("reasoning_effort")}),
    )
    if uses_format:
        [(action, translation)] = catalog.entries.values()
        system_prompt = f"{system_prompt}\n\n{action.description}".strip()
        output_config["format"] = {"type": "json_schema", "schema": translation.schema}
    # Without `eager_input_streaming`, a stream withholds each argument until it is complete. It is also set when not
    # streaming, because a change to the tools invalidates the prompt cache and every thinking block.
    is_eager = "eager_input_streaming" not in target.omitted_fields
    is_vertex = target.provider.cloud == "vertex"  # has the model in the URL
    fields = {
        **({"anthropic_version": API_VERSION} if is_vertex else {"model": target.model}),
        "max_tokens": options.get("max_tokens") or DEFAULT_MAX_TOKENS,
        **target.get_sampling_fields(),
        "output_config": output_config or None,
        "cache_control": None,
        "tools": None
        if uses_format
        else base.encode_tools(catalog, _encode_eager_tools if is_eager else _encode_tools),
        "system": system_prompt or None,
        "messages": _encode_turns(target, request),
        "stream": target.should_stream(request) or None,
    }
    if request.cache and "cache_control" not in target.omitted_fields:
        _add_cache_breakpoints(fields, (options.get("extra_body") or {}).get("cache_control", {}))
    return base.encode_body(target, fields)


def _add_cache_breakpoints(fields: dict[str, Any], settings: Mapping[str, Any] | None) -> None:
    """Cache the whole request for the next step, and its tools and system prompt for other conversations.

    Both breakpoints get the same `settings`, because a longer `ttl` must not follow a shorter one.
    """
    if settings is None:
        return
    marker = fields["cache_control"] = {"type": "ephemeral", **settings}
    tools, system_prompt = fields["tools"] or b"", fields["system"] or ""
    if len(tools) + len(system_prompt.encode(errors="replace")) < MIN_CACHEABLE_BYTES:
        return
    if system_prompt:
        fields["system"] = [{"type": "text", "text": system_prompt, "cache_control": marker}]
    else:  # extends the last tool's object, so that the cached encoding of the list is reused
        fields["tools"] = Raw(b'%b,"cache_control":%b}]' % (bytes(tools)[:-2], base.encode_payload(marker)))


def _uses_output_format(request: Request, catalog: ToolCatalog) -> bool:
    """Whether the only, required action is sent as `output_config.format`.

    The newest models reject a forced `tool_choice`. A conversation that already contains calls needs `tools` instead.
    """
    if not request.required or len(catalog.entries) != 1:
        return False
    [(_, translation)] = catalog.entries.values()
    return translation.strict and not any(message.calls for message in request.messages)


def _encode_turns(target: Target, request: Request) -> list[dict[str, Any]]:
    """Merge consecutive messages of one role, because the results of parallel calls must share a turn."""
    turns: list[dict[str, Any]] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if blocks := base.encode_message(target, message, _encode_blocks):
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] = turns[-1]["content"] + blocks
            else:
                turns.append({"role": role, "content": blocks})
        elif message.role == "user" and not (turns and turns[-1]["role"] == "user"):
            # Without this turn, `messages` would be empty, or would end in the previous answer as a prefill.
            turns.append({"role": "user", "content": [_encode_part(BLANK_MESSAGE_TEXT)]})
    return turns


def _encode_tools(catalog: ToolCatalog) -> list[Any]:
    tools = base.build_function_definitions(catalog)
    for tool in tools:
        tool["input_schema"] = tool.pop("parameters")
    return tools


def _encode_eager_tools(catalog: ToolCatalog) -> list[Any]:
    return [tool | {"eager_input_streaming": True} for tool in _encode_tools(catalog)]


def _encode_blocks(target: Target, message: Message) -> list[Any]:
    # The API rejects a blank text block.
    parts = [_encode_part(part) for part in message.parts if not isinstance(part, str) or part.strip()]
    if message.role == "tool":
        result = {"content": parts if message.media else message.text or None, "is_error": message.is_error or None}
        return [
            {"type": "tool_result", "tool_use_id": target.normalize_call_id(message.call_id), **base.omit_none(result)}
        ]
    return parts + [
        _encode_call(target.normalize_call_id(call.id), call.name, call.arguments) for call in message.calls
    ]


def _encode_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {
        "type": "tool_use",
        "id": id,
        "name": make_sent_name(name),
        "input": Raw(base.sanitize_arguments(arguments)),
    }


def _encode_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    data = part.base64
    source = (
        {"type": "base64", "media_type": part.media_type, "data": data} if data else {"type": "url", "url": part.url}
    )
    return {"type": "image" if part.is_image else "document", "source": source}


def build_payload_items(builder: ReplyBuilder) -> list[Any]:
    blocks = builder.encode_items(_encode_call)
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


class TokenDetails(Struct):
    thinking_tokens: int = 0


class UsagePayload(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens_details: TokenDetails | None = None

    def to_usage(self) -> Usage:
        """Anthropic's `input_tokens` excludes cache reads and cache writes."""
        cached, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        return Usage(
            (self.input_tokens or 0) + cached + written,
            self.output_tokens or 0,
            cached,
            (self.output_tokens_details or TokenDetails()).thinking_tokens,
            cache_write_tokens=written,
        )


class MessagePayload(Struct, gc=False):
    content: list[dict[str, Raw]] | None = None
    usage: UsagePayload | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None


class DeltaPayload(Struct, gc=False):
    """The delta of a message or of a content block."""

    type: str = ""
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None
    text: str = ""
    partial_json: str = ""
    thinking: str = ""
    signature: str = ""
    content: Any = None
    encrypted_content: str | None = None


class Event(Struct, gc=False):
    type: str = "error"
    index: int = 0
    delta: DeltaPayload | None = None
    content_block: dict[str, Raw] | None = None
    message: MessagePayload | None = None
    usage: UsagePayload | None = None


_parse_message = msgspec.json.Decoder(MessagePayload).decode
_parse_event = msgspec.json.Decoder(Event).decode


def decode_response(body: bytes, builder: ReplyBuilder) -> None:
    message = _parse_message(body)
    if message.content is None:
        raise ProviderError(body)
    for block in message.content:
        _open_block(block, builder)
    builder.usage = (message.usage or UsagePayload()).to_usage()
    _decode_stop_reason(message, builder)


def _open_block(fields: dict[str, Raw], builder: ReplyBuilder) -> Any:
    block = decode_block(fields, "input")
    if block["type"] == "tool_use":
        builder.items.append(builder.open_call(block.get("id") or "", block["name"], block.pop("input", ""), block))
        return builder.items[-1]
    builder.items.append(block)
    if block["type"] == "text":
        _append_text(block["text"], builder)
    elif not _uses_output_format(builder.request, builder.catalog):
        # With an output format, the text block is stored as a call, so the original blocks cannot be sent back.
        builder.needs_payload = True
    return block


def _append_text(text: str, builder: ReplyBuilder) -> None:
    if _uses_output_format(builder.request, builder.catalog):
        builder.append_formatted_output(text)
    else:
        builder.append_text(text)


def _decode_stop_reason(payload: MessagePayload | DeltaPayload, builder: ReplyBuilder) -> None:
    builder.finish = FINISH_REASONS.get(payload.stop_reason or "", "interrupted")
    if payload.stop_reason == "refusal":
        builder.refusal = (
            (payload.stop_details or {}).get("explanation")
            or "".join(builder.text_chunks)
            or base.CONTENT_FILTER_REASON
        )


class Decoder:
    """The `StreamDecoder` of this API."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.blocks = BlockAssembler(builder)
        self.usage = UsagePayload()

    def decode_event(self, data: bytes) -> int:
        event = _parse_event(data)
        if event.type == "content_block_delta" and event.delta:
            delta = event.delta
            self._decode_delta(event.index, delta)
            return len(data if delta.content else delta.partial_json or delta.text or delta.thinking or delta.signature)
        if event.type == "content_block_start" and event.content_block:
            self.blocks.open_block(event.index, _open_block(event.content_block, self.builder))
            return len(data)
        if event.type == "content_block_stop":
            self.blocks.close_block(event.index)
        elif event.type == "message_start" and event.message:
            self._update_usage(event.message.usage)
        elif event.type == "message_delta" and event.delta:
            self._update_usage(event.usage)
            _decode_stop_reason(event.delta, self.builder)
        elif event.type == "message_stop":
            self.builder.has_final_event = True
        elif event.type == "error":
            raise ProviderError(data)
        return 0

    def _decode_delta(self, index: int, delta: DeltaPayload) -> None:
        if delta.partial_json:
            self.blocks.append_arguments(index, delta.partial_json)
        elif delta.text:
            _append_text(delta.text, self.builder)
            self.blocks.append_to_field(index, "text", delta.text)
        elif delta.thinking:
            self.blocks.append_to_field(index, "thinking", delta.thinking)
        elif delta.signature:
            self.blocks.append_to_field(index, "signature", delta.signature)
        elif delta.type == "compaction_delta":  # holds the whole summary, not an increment
            fields = {"content": delta.content, "encrypted_content": delta.encrypted_content}
            self.blocks.get_fields(index).update(base.omit_none(fields))

    def _update_usage(self, usage: UsagePayload | None) -> None:
        """Later counts are cumulative, and omit the fields that have not changed."""
        updated_fields = base.omit_none(msgspec.structs.asdict(usage or UsagePayload()))
        self.usage = msgspec.structs.replace(self.usage, **updated_fields)
        self.builder.usage = self.usage.to_usage()

    def finish_stream(self) -> None:
        self.blocks.finish_blocks()
