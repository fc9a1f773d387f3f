"""The codec protocol, the tool catalog of a request, the reply builder, and encoding functions that codecs share."""

import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

import msgspec
from msgspec import Raw

from duly.actions.dialects import Translation, translate_all
from duly.core import Rejected
from duly.core.serialization import decode_json, encode_json, format_json
from duly.models.providers import Provider
from duly.models.types import Call, Delta, Finish, Message, ModelOptions, ProviderPayload, Request, Usage
lazy from duly.actions import Action
lazy from duly.actions.parsing import parse_arguments

MAX_CALLS = 10_000
MAX_UNSTREAMED_TOKENS = 21_333  # by Anthropic's SDK, a longer reply may outlast an idle connection
REQUIRED_CALL_PROMPT = "Answer by calling one of the tools, not in prose."
CONTENT_FILTER_REASON = "the provider's content filter stopped the reply"


class Codec(Protocol):
    """The interface of each API module in this package."""

    PATH: str
    HEADERS: Mapping[str, str]
    DIALECT: str
    Decoder: Callable[[ReplyBuilder], StreamDecoder]

    def encode_request(self, target: Target, request: Request, catalog: ToolCatalog) -> bytes:
        """Return the request body."""

    def decode_response(self, body: bytes, builder: ReplyBuilder) -> None:
        """Decode a response that is not streamed into `builder`, or raise `ProviderError`."""

    def build_payload_items(self, builder: ReplyBuilder) -> list[Any]:
        """Return the items of the reply's `ProviderPayload`."""


class StreamDecoder(Protocol):
    """Decodes the events of one stream into a `ReplyBuilder`."""

    def decode_event(self, data: bytes) -> int:
        """Decode one event and return the approximate size of the content that it adds: 0 for a keep-alive."""

    def finish_stream(self) -> None:
        """Complete the reply after the last event."""


class Target(msgspec.Struct, frozen=True):
    """The recipient of a request, and what it accepts. An adaptation replaces it with a modified copy.

    Attributes:
        origin: Identifies the API and the host.
        omitted_fields: The request fields that the model rejects.
        tool_reasoning_effort: Replaces the `reasoning_effort` option in a Chat Completions request with tools.
        binds_payloads: Whether a `ProviderPayload` is valid only after the request that it answered.
        rejected_payloads: The hashes of the payloads that the model has rejected.
        complex_catalogs: The checksums of the catalogs whose schemas the model has rejected in strict mode.
    """

    model: str
    provider: Provider
    origin: str
    options: ModelOptions
    omitted_fields: frozenset[str] = frozenset()
    tool_reasoning_effort: str | None = None
    binds_payloads: bool = False
    rejected_payloads: tuple[int, ...] = ()
    complex_catalogs: tuple[int, ...] = ()

    def should_stream(self, request: Request) -> bool:
        """Whether to request a stream, which a long reply needs even if the caller takes only the `Reply`."""
        return request.stream or (
            self.provider.api == "anthropic" and (self.options.get("max_tokens") or 0) > MAX_UNSTREAMED_TOKENS
        )

    def get_sampling_fields(self) -> dict[str, Any]:
        return {name: self.options.get(name) for name in ("temperature", "top_p") if name not in self.omitted_fields}

    def normalize_call_id(self, id: str) -> str:
        """Map `id`, which may come from another provider, deterministically to one that this provider accepts."""
        if re.fullmatch(self.provider.call_id_pattern, id):
            return id
        return f"c{zlib.crc32(id.encode(errors='replace')):08x}"


class ToolCatalog:
    """The actions of a request, translated to one schema dialect, and the reverse mapping for replies.

    Attributes:
        entries: Each action and its translation, by the name that is sent to the provider.
        as_format: Whether the only action is sent as the response format, so that the reply's text is its arguments.
    """

    def __init__(
        self, actions: tuple[Action, ...], dialect: str, as_format: bool = False, allows_strict: bool = True
    ) -> None:
        self.as_format = as_format
        self.entries: dict[str, tuple[Action, Translation]] = {}
        self._encodings: dict[object, Any] = {}
        for action, translation in zip(actions, translate_all(actions, dialect), strict=True):
            if not allows_strict:
                translation = replace(translation, strict=False)
            existing, _ = self.entries.setdefault(translation.name, (action, translation))
            if existing is not action:
                raise ValueError(
                    f"The actions `{existing.name}` and `{action.name}` would both be sent as `{translation.name}`. "
                    "Rename one of them."
                )

    @cached_property
    def checksum(self) -> int:
        """A checksum of the tool definitions."""
        return zlib.crc32(encode_payload(build_function_definitions(self)))

    def get_encoding[T](self, encoder: Callable[..., T], *args: object) -> T:
        """Return `encoder(self, *args)`, computing it only once."""
        key = encoder, args
        if key not in self._encodings:
            self._encodings[key] = encoder(self, *args)
        encoding: T = self._encodings[key]
        return encoding

    def restore_name(self, name: str) -> str:
        """Return the declared name of the action that was sent as `name`."""
        return self.entries[name][0].name if name in self.entries else name

    def restore_arguments(self, name: str, arguments: str) -> str:
        """Map `arguments` back to the action's own schema. Invalid JSON is returned unchanged, to be rejected later."""
        if name not in self.entries:
            return arguments
        _, translation = self.entries[name]
        if translation.is_identity or not (translation.arguments or "null" in arguments):  # avoids parsing them twice
            return arguments
        try:
            return format_json(translation.restore(parse_arguments(arguments)))
        except Rejected, UnicodeEncodeError:
            return arguments


get_catalog = lru_cache(maxsize=512)(ToolCatalog)


# Encoding

type MessageEncoder = Callable[[Target, Message], list[Any]]
type ToolsEncoder = Callable[[ToolCatalog], list[Any]]


def build_system_prompt(request: Request, is_call_forced: bool) -> str:
    """Join the instructions and all system messages: most APIs and chat templates accept one, at the start.

    Unless `is_call_forced`, a required call is requested in the prompt.
    """
    texts = [request.instructions, *(message.text for message in request.messages if message.role == "system")]
    if request.required and request.actions and not is_call_forced:
        texts.append(REQUIRED_CALL_PROMPT)
    return "\n\n".join(filter(None, texts))


def encode_message(target: Target, message: Message, encoder: MessageEncoder) -> list[Raw]:
    """Return the items that represent `message` in the target's API. The result is cached on the message."""
    items: list[Raw] | None = message.encodings.get(target.origin)
    if items is None:
        if message.role == "system":
            items = []
        elif message.original and message.original.origin == target.origin:
            items = [Raw(item) for item in message.original.items]
        else:
            items = [Raw(encode_payload(item)) for item in encoder(target, message)]
        message.encodings[target.origin] = items
    return items


def encode_messages(target: Target, request: Request, encoder: MessageEncoder) -> list[Raw]:
    items: list[Raw] = []
    for message in request.messages:
        items += message.encodings.get(target.origin) or encode_message(target, message, encoder)
    return items


def encode_tools(catalog: ToolCatalog, encoder: ToolsEncoder) -> Raw | None:
    """Return the tool definitions in one API's format, or None if there are none. The result is cached."""
    return catalog.get_encoding(_serialize_tools, encoder) if catalog.entries else None


def _serialize_tools(catalog: ToolCatalog, encoder: ToolsEncoder) -> Raw:
    return Raw(encode_payload(encoder(catalog)))


def build_function_definitions(catalog: ToolCatalog) -> list[dict[str, Any]]:
    return [
        omit_none(
            {
                "name": name,
                "description": action.description or None,
                "parameters": translation.schema,
                "strict": translation.strict,
            }
        )
        for name, (action, translation) in catalog.entries.items()
    ]


def encode_body(target: Target, fields: dict[str, Any]) -> bytes:
    """Serialize `fields` without None values. An `extra_body` value replaces a field; two dicts are merged.

    Each codec lists its fields in one order: the constant ones, the messages, and those that depend on streaming. So
    a body starts with the bytes of the previous step's body, up to the end of that step's messages.
    """
    for name, value in (target.options.get("extra_body") or {}).items():
        is_mergeable = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if is_mergeable else value
    return encode_payload(omit_none(fields))


def omit_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def encode_payload(value: Any) -> bytes:
    try:
        return encode_json(value)
    except UnicodeEncodeError:  # a lone surrogate, as in a file name that is not UTF-8
        return encode_json(_replace_surrogates(value))


def _replace_surrogates(value: Any) -> Any:
    match value:
        case str():
            return value.encode(errors="replace").decode()
        case list():
            return [_replace_surrogates(item) for item in value]
        case dict():
            return {_replace_surrogates(key): _replace_surrogates(item) for key, item in value.items()}
    return value


def sanitize_arguments(arguments: str) -> str:
    """Replace invalid arguments in the history with `{}`, because servers parse them and would reject the request."""
    return arguments if is_json_object(arguments) else "{}"


_check_json_syntax = msgspec.json.Decoder(Raw).decode


def is_json_object(text: str) -> bool:
    """Whether `text` is exactly one complete JSON object."""
    try:
        _check_json_syntax(text)
    except ValueError, RecursionError:
        return False
    return text.lstrip().startswith("{")


# Decoding


class CallBuilder:
    """A tool call that is being decoded.

    Attributes:
        index: Its index among the reply's calls, in order of appearance.
        chunks: The received parts of its arguments.
        emitted_count: How many of `chunks` have been emitted as deltas.
        extra_fields: The provider's other fields of the call, which are part of the `ProviderPayload`.
    """

    __slots__ = ("chunks", "emitted_count", "extra_fields", "id", "index", "name")

    def __init__(self, index: int, id: str, name: str, arguments: str, extra_fields: dict[str, Any]) -> None:
        self.index = index
        self.id = id
        self.name = name
        self.chunks = [arguments] if arguments else []
        self.emitted_count = 0
        self.extra_fields = extra_fields

    @property
    def arguments(self) -> str:
        return "".join(self.chunks)


class ReplyBuilder:
    """A reply that is being decoded. Names and arguments are still in the provider's dialect.

    Attributes:
        items: The reply in the provider's format, with a `CallBuilder` in place of each call.
        needs_payload: Whether `items` contain reasoning or a signature, and so must be sent back.
        finish: "interrupted" until the provider reports a finish reason.
        ambiguity: Why a stream that the provider completed has more than one interpretation, if it has.
        has_final_event: Whether the event that terminates the stream has arrived.
        deltas: The deltas that the caller has not yet yielded. The caller clears the list.
    """

    def __init__(self, request: Request, catalog: ToolCatalog) -> None:
        self.request = request
        self.catalog = catalog
        self.text_chunks: list[str] = []
        self.calls: list[CallBuilder] = []
        self.items: list[Any] = []
        self.needs_payload = False
        self.usage = Usage()
        self.finish: Finish = "interrupted"
        self.refusal: str | None = None
        self.ambiguity = ""
        self.has_final_event = False
        self.deltas: list[Delta] = []

    def append_text(self, text: str) -> None:
        if self.catalog.as_format:
            self.append_formatted_output(text)
        elif text:
            self.text_chunks.append(text)
            self.deltas.append(Delta(text))

    def append_formatted_output(self, text: str) -> None:
        """Append `text` to the arguments of the action that was sent as the response format."""
        if text:
            [name] = self.catalog.entries
            self.append_arguments(self.calls[0] if self.calls else self.open_call("", name), text)

    def open_call(
        self, id: str, name: str, arguments: str = "", extra_fields: dict[str, Any] | None = None
    ) -> CallBuilder:
        if len(self.calls) >= MAX_CALLS:
            raise ValueError(f"a reply may have at most {MAX_CALLS} tool calls")
        call = CallBuilder(len(self.calls), id, name, arguments, extra_fields or {})
        self.calls.append(call)
        return call

    def append_arguments(self, call: CallBuilder, chunk: str) -> None:
        if chunk:
            call.chunks.append(chunk)
            self.emit_arguments(call)

    def emit_arguments(self, call: CallBuilder) -> None:
        """Add a delta with the arguments of `call` that have not been emitted yet."""
        if call.emitted_count < len(call.chunks):
            text = "".join(call.chunks[call.emitted_count :])
            self.deltas.append(Delta(text, call.index, self.catalog.restore_name(call.name)))
            call.emitted_count = len(call.chunks)

    def mark_unreliable(self, ambiguity: str = "") -> None:
        """Prevent a reply that the provider reported as complete from being used."""
        if self.finish == "stop":
            self.finish, self.ambiguity = "interrupted", ambiguity

    def encode_items(self, encode_call: Callable[[str, str, str], dict[str, Any]]) -> list[dict[str, Any]]:
        """Return `items`, with each call encoded by `encode_call(id, name, arguments)` under its final id."""
        return [
            item.extra_fields | encode_call(item.id, item.name, item.arguments)
            if isinstance(item, CallBuilder)
            else item
            for item in self.items
        ]

    def build_message(self, payload: ProviderPayload | None = None) -> Message:
        """Return the assistant message, with the actions' declared names and schemas."""
        restore_name, restore_arguments = self.catalog.restore_name, self.catalog.restore_arguments
        calls = [
            Call(call.id, restore_name(call.name), restore_arguments(call.name, call.arguments)) for call in self.calls
        ]
        return Message("assistant", "".join(self.text_chunks), tuple(calls), original=payload)


type Block = dict[str, Any] | CallBuilder


def decode_block(fields: dict[str, Raw], arguments_field: str) -> dict[str, Any]:
    """Decode a content block. A call's arguments stay text, to preserve every digit and any duplicate key."""
    is_call = "name" in fields
    return {
        name: str(raw, "utf-8") if is_call and name == arguments_field else decode_json(raw)
        for name, raw in fields.items()
    }


class BlockAssembler:
    """Assembles content blocks that a stream opens, extends and closes by index, as Anthropic and Gemini do."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self._builder = builder
        self._blocks: dict[int, Block] = {}
        self._field_chunks: dict[tuple[int, str], list[str]] = {}
        self._open_indexes: set[int] = set()
        self._is_ambiguous = False  # two blocks were open at one index, so a delta may belong to either

    def open_block(self, index: int, block: Block) -> None:
        self._is_ambiguous |= index in self._open_indexes
        self._open_indexes.add(index)
        self._blocks[index] = block
        if isinstance(block, CallBuilder):
            if block.chunks == ["{}"]:  # a placeholder for the arguments that follow
                block.chunks.clear()
            self._builder.emit_arguments(block)

    def close_block(self, index: int) -> None:
        self._open_indexes.discard(index)

    def get_fields(self, index: int) -> dict[str, Any]:
        block = self._blocks[index]
        return block.extra_fields if isinstance(block, CallBuilder) else block

    def append_to_field(self, index: int, field: str, chunk: str) -> None:
        self._field_chunks.setdefault((index, field), []).append(chunk)

    def append_arguments(self, index: int, chunk: str) -> None:
        if isinstance(block := self._blocks[index], CallBuilder):
            self._builder.append_arguments(block, chunk)

    def finish_blocks(self) -> None:
        if self._is_ambiguous and self._builder.calls:
            self._builder.mark_unreliable("two content blocks were open at the same index")
        for (index, field), chunks in self._field_chunks.items():
            fields = self.get_fields(index)
            fields[field] = (fields.get(field) or "") + "".join(chunks)
