"""The Chat Completions API of OpenAI and of compatible servers."""

from collections.abc import Mapping
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct

from duly.actions.types import make_sent_name
from duly.models.codecs import base
from duly.models.codecs.base import ReplyBuilder, Target, ToolCatalog
from duly.models.codecs.fragments import CallAssembler, Fragment
from duly.models.errors import ProviderError
from duly.models.types import Finish, Message, Part, Request, Usage, part_to_json

PATH = "/chat/completions"
HEADERS: Mapping[str, str] = frozendict()
DIALECT = "openai"

STOP_REASONS = (
    "stop",
    "tool_calls",
    "function_call",
    "tool_call",
    "tool_use",
    "end_turn",
    "stop_sequence",
    "eos",
    "eos_token",
)
FINISH_REASONS: Mapping[str, Finish] = frozendict(
    {
        **dict.fromkeys(STOP_REASONS, "stop"),
        **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    }
)
REFUSAL_REASONS = ("content_filter", "sensitive", "refusal")


def encode_request(target: Target, request: Request, catalog: ToolCatalog) -> bytes:
    provider, options = target.provider, target.options
    if any(not isinstance(message.content, str) for message in request.messages):
        request = _move_tool_media_to_user_messages(target, request)
    if provider.requires_assistant_after_tool:
        request = _separate_tool_and_user_messages(request)
    messages: list[Any] = base.encode_messages(target, request, _encode_message)
    if instructions := base.build_system_prompt(request, provider.supports_forced_call):
        messages.insert(0, {"role": "system", "content": instructions})
    tool_effort = target.tool_reasoning_effort if catalog.entries else None
    fields: dict[str, Any] = {
        "model": target.model,
        **target.get_sampling_fields(),
        provider.max_tokens_field: options.get("max_tokens"),
        "reasoning_effort": tool_effort or options.get("reasoning_effort"),
        "tools": base.encode_tools(catalog, _encode_tools),
        "tool_choice": "required" if request.required and catalog.entries and provider.supports_forced_call else None,
        "messages": messages,
        "stream": request.stream or None,
        "stream_options": {"include_usage": True} if request.stream and provider.supports_stream_options else None,
    }
    if catalog.as_format:
        [(name, (_, translation))] = catalog.entries.items()
        response_format = {"type": "json_schema", "json_schema": {"name": name, "schema": translation.schema}}
        fields |= {"tools": None, "response_format": response_format}
    return base.encode_body(target, fields)


def _move_tool_media_to_user_messages(target: Target, request: Request) -> Request:
    """Add a user message with the media of each group of tool messages, which accept only text and must be adjacent."""
    messages: list[Message] = []
    for role, group in groupby(request.messages, attrgetter("role")):
        parts: list[Part] = []
        for message in group:
            messages.append(message)
            if role == "tool" and (media := message.media):
                parts += [
                    f"Returned by the tool call {target.normalize_call_id(message.call_id)}, not sent by the user:",
                    *media,
                ]
        if parts:
            messages.append(Message("user", tuple(parts)))
    return msgspec.structs.replace(request, messages=messages)


def _separate_tool_and_user_messages(request: Request) -> Request:
    messages = list(request.messages[:1])
    for previous, message in pairwise(request.messages):
        if (previous.role, message.role) == ("tool", "user"):
            messages.append(Message("assistant", "Done."))
        messages.append(message)
    return msgspec.structs.replace(request, messages=messages)


def _encode_tools(catalog: ToolCatalog) -> list[Any]:
    return [{"type": "function", "function": function} for function in base.build_function_definitions(catalog)]


def _encode_message(target: Target, message: Message) -> list[Any]:
    if message.role == "tool":
        content = message.text or ("The result follows in the next user message." if message.media else "")
        return [{"role": "tool", "tool_call_id": target.normalize_call_id(message.call_id), "content": content}]
    if message.role == "user" and not isinstance(message.content, str):
        return [{"role": "user", "content": [_encode_part(target, part) for part in message.content]}]
    if not message.calls:
        return [{"role": message.role, "content": message.text}]
    calls = [
        _encode_call(target.normalize_call_id(call.id), make_sent_name(call.name), call.arguments)
        for call in message.calls
    ]
    reasoning = {"reasoning_content": ""} if target.provider.requires_reasoning_content else {}
    return [{"role": "assistant", "content": message.text or None, "tool_calls": calls, **reasoning}]


def _encode_part(target: Target, part: Part) -> dict[str, Any]:
    if target.provider.uses_document_url and not isinstance(part, str) and not part.is_image:
        return {"type": "document_url", "document_url": part.url}
    return part_to_json(part)


def _encode_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": base.sanitize_arguments(arguments)}}


def build_payload_items(builder: ReplyBuilder) -> list[Any]:
    message: dict[str, Any] = {"role": "assistant", "content": "".join(builder.text_chunks)}
    reasoning_chunks: dict[str, list[Any]] = {}
    for field, chunk in builder.items:
        reasoning_chunks.setdefault(field, []).append(chunk)
    if "content" in reasoning_chunks:
        message["content"] = reasoning_chunks["content"] + (
            [part_to_json(message["content"])] if builder.text_chunks else []
        )
    for field in reasoning_chunks.keys() & {"reasoning_content", "reasoning"}:
        message[field] = "".join(reasoning_chunks[field])
    if "reasoning_details" in reasoning_chunks:
        message["reasoning_details"] = _merge_reasoning_details(reasoning_chunks["reasoning_details"])
    if builder.calls:
        message["tool_calls"] = [
            _encode_call(call.id, make_sent_name(call.name), call.arguments) | call.extra_fields
            for call in builder.calls
        ]
    return [message]


def _merge_reasoning_details(chunks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge the chunks of each OpenRouter reasoning block, whose signature is valid only for the complete block."""
    blocks: list[dict[str, Any]] = []
    for chunk in chunks:
        last = blocks[-1] if blocks else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(chunk.get("type", ""))
        is_continuation = all(last.get(key) == chunk.get(key) for key in ("type", "index")) and not last.get(
            "signature"
        )
        if field and is_continuation:
            last |= base.omit_none(chunk) | {field: (last.get(field) or "") + (chunk.get(field) or "")}
        else:
            blocks.append(dict(chunk))
    return blocks


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Raw = Raw(b"null")

    @property
    def arguments_text(self) -> str:
        """The arguments as JSON text. Some servers send an object instead of a string."""
        try:
            return _parse_string(self.arguments) or ""
        except msgspec.ValidationError:
            return str(self.arguments, "utf-8")


class ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None  # contains Gemini's thought signature


class MessagePayload(Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ToolCall] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[dict[str, Any]] | None = None


class Choice(Struct, gc=False):
    index: int | None = 0
    message: MessagePayload | None = None
    delta: MessagePayload | None = None
    finish_reason: str | None = None
    error: Any = None


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    created_cache_tokens: int | None = None  # vLLM
    reasoning_tokens: int | None = None
    audio_tokens: int | None = None


class UsagePayload(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cached_tokens: int | None = None  # Moonshot
    num_cached_tokens: int | None = None  # Mistral
    cache_creation_input_tokens: int | None = None  # proxies of Anthropic

    def to_usage(self) -> Usage:
        """Only `total_tokens` includes Gemini's thought tokens, which are output, and Mistral's audio tokens."""
        input_tokens, details = self.prompt_tokens or 0, self.prompt_tokens_details or NO_DETAILS
        cached = details.cached_tokens or self.prompt_cache_hit_tokens or self.cached_tokens or self.num_cached_tokens
        written = details.cache_write_tokens or details.created_cache_tokens or self.cache_creation_input_tokens
        return Usage(
            input_tokens,
            max(self.completion_tokens or 0, (self.total_tokens or 0) - input_tokens - (details.audio_tokens or 0)),
            cached or 0,
            (self.completion_tokens_details or NO_DETAILS).reasoning_tokens or 0,
            cache_write_tokens=written or 0,
        )


class GroqExtension(Struct, gc=False):
    usage: UsagePayload | None = None


class Completion(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: UsagePayload | None = None
    x_groq: GroqExtension | None = None
    error: Any = None


_parse_completion = msgspec.json.Decoder(Completion).decode
_parse_string = msgspec.json.Decoder(str | None).decode
EMPTY_FUNCTION = Function()
NO_DETAILS = TokenDetails()


def decode_response(body: bytes, builder: ReplyBuilder) -> None:
    choice = _decode_first_choice(body, builder)
    if choice is None or choice.message is None:
        raise ProviderError(body)
    _decode_content(choice.message, builder)
    for call in choice.message.tool_calls or ():
        function = call.function or EMPTY_FUNCTION
        extra_fields = {"extra_content": call.extra_content} if call.extra_content else None
        builder.open_call(str(call.id or ""), function.name or "", function.arguments_text, extra_fields)
        builder.needs_payload |= bool(extra_fields)
    _decode_finish_reason(choice.finish_reason or "stop", builder)


def _decode_first_choice(data: bytes, builder: ReplyBuilder) -> Choice | None:
    completion = _parse_completion(data)
    if completion.error:
        raise ProviderError(data)
    if completion.usage:
        builder.usage = completion.usage.to_usage()
    elif completion.x_groq and completion.x_groq.usage:
        builder.usage = completion.x_groq.usage.to_usage()
    for choice in completion.choices or ():
        if choice.error:
            raise ProviderError(base.encode_payload(choice.error))
        if not choice.index:
            return choice
    return None


def _decode_content(payload: MessagePayload, builder: ReplyBuilder) -> None:
    if isinstance(payload.content, str):
        builder.append_text(payload.content)
    elif payload.content:
        for part in payload.content:
            if part.get("type") == "text":
                builder.append_text(str(part.get("text") or ""))
            else:
                _store_reasoning("content", part, builder)
    if payload.refusal:
        builder.refusal = (builder.refusal or "") + payload.refusal
    if payload.reasoning_content:
        _store_reasoning("reasoning_content", payload.reasoning_content, builder)
    elif payload.reasoning and isinstance(payload.reasoning, str):
        _store_reasoning("reasoning", payload.reasoning, builder)
    for detail in payload.reasoning_details or ():
        _store_reasoning("reasoning_details", detail, builder)


def _store_reasoning(field: str, chunk: Any, builder: ReplyBuilder) -> None:
    builder.items.append((field, chunk))
    builder.needs_payload = True


def _decode_finish_reason(reason: str, builder: ReplyBuilder) -> None:
    builder.finish = FINISH_REASONS.get(reason.lower(), "interrupted")
    if reason in REFUSAL_REASONS:
        builder.refusal = builder.refusal or base.CONTENT_FILTER_REASON


class Decoder:
    """The `StreamDecoder` of this API."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.assembler = CallAssembler(builder)
        self.finish_reason = ""

    def decode_event(self, data: bytes) -> int:
        choice, size = _decode_first_choice(data, self.builder), 0
        if choice is None:
            return 0
        if payload := choice.delta:
            _decode_content(payload, self.builder)
            for field in (
                payload.content,
                payload.refusal,
                payload.reasoning_content,
                payload.reasoning,
                payload.reasoning_details,
            ):
                if field:
                    size += len(field if isinstance(field, str) else base.encode_payload(field))
            for part in payload.tool_calls or ():
                function = part.function or EMPTY_FUNCTION
                fragment = Fragment(
                    part.index, str(part.id or ""), function.name or "", function.arguments_text, part.extra_content
                )
                size += self.assembler.add_fragment(fragment)
        # A later `stop` does not override `length`.
        if choice.finish_reason and (not self.finish_reason or self.finish_reason.lower() in STOP_REASONS):
            self.finish_reason = choice.finish_reason
        return size

    def finish_stream(self) -> None:
        ambiguity = self.assembler.finish_calls()
        if self.finish_reason:
            _decode_finish_reason(self.finish_reason, self.builder)
        elif self.builder.has_final_event and all(call.chunks for call in self.builder.calls):
            self.builder.finish = "stop"  # excludes a call without arguments, which may have been truncated
        if ambiguity:
            self.builder.mark_unreliable(ambiguity)
