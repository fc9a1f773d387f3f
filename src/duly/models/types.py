"""Provider-neutral messages, requests and replies, and the interface that every model implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypedDict

import msgspec

from duly.core.media import PDF, Media
from duly.core.serialization import format_json
lazy from duly.actions import Action
lazy from duly.concurrency import IOBackend

type Role = Literal["system", "user", "assistant", "tool"]
type Part = str | Media
# "length": the token limit was reached. "interrupted": the reply is incomplete or ambiguous for another reason.
type Finish = Literal["stop", "length", "interrupted"]

ROLES: Mapping[str, Role] = frozendict(
    system="system", developer="system", user="user", assistant="assistant", tool="tool"
)


def generate_call_id() -> str:
    """Return a random id for a `Call`."""
    return "call_" + os.urandom(12).hex()


class Call(msgspec.Struct, frozen=True):
    """A tool call in a reply.

    Attributes:
        id: Pairs the call with its result.
        name: The action's declared name, not the sanitized one that the provider saw.
        arguments: JSON text that has not been parsed or validated.
    """

    id: str
    name: str
    arguments: str


class ProviderPayload(msgspec.Struct, frozen=True):
    """A reply in its provider's format, kept when it contains reasoning or signatures.

    Attributes:
        origin: The API and host that produced it. It is sent back to that origin only.
        items: The JSON text of each item, to be sent back unchanged.
        binding: A checksum of the request that it answered, if the model accepts it only after that same request.
    """

    origin: str
    items: tuple[str, ...]
    binding: str = ""

    def to_json(self) -> dict[str, Any]:
        """Return the payload as a dict, without an empty `binding`."""
        return {"origin": self.origin, "items": list(self.items)} | ({"binding": self.binding} if self.binding else {})


class Message(msgspec.Struct, frozen=True, dict=True):
    """One message of a conversation. Its JSON form is that of Chat Completions.

    Every call needs exactly one result, directly after the message that made it. Reuse the same objects across
    requests: each caches its encoding.

    Attributes:
        role: `system`, `user`, `assistant` or `tool`.
        content: Text, or a tuple of text and `Media` parts in a user or tool message.
        calls: The tool calls of an assistant message.
        call_id: In a tool message, the id of the call that it is the result of.
        name: In a tool message, the name of the action.
        is_error: In a tool message, whether the call failed.
        original: The provider's format of an assistant message that contains reasoning or signatures.
        sources: For a message that replaces others, the texts in those that can ground a value. No model is sent them.
    """

    role: Role
    content: str | tuple[Part, ...] = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    name: str = ""
    is_error: bool = False
    original: ProviderPayload | None = None
    sources: tuple[tuple[str, str, str, str], ...] | None = None

    @cached_property
    def encodings(self) -> dict[object, Any]:
        """The codecs' cache of encoded forms of this message."""
        return {}

    @cached_property
    def without_sources(self) -> Message:
        """The message as a model is sent it."""
        return msgspec.structs.replace(self, sources=None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, msgspec.structs.astuple(self)

    @property
    def parts(self) -> tuple[Part, ...]:
        """`content` as a tuple."""
        if isinstance(self.content, str):
            return (self.content,) if self.content else ()
        return self.content

    @property
    def text(self) -> str:
        """`content` without its images and PDFs."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part for part in self.content if isinstance(part, str))

    @property
    def media(self) -> tuple[Media, ...]:
        """The images and PDFs in `content`."""
        if isinstance(self.content, str):
            return ()
        return tuple(part for part in self.content if isinstance(part, Media))

    def to_json(self) -> dict[str, Any]:
        """Return the message as a Chat Completions dict."""
        content = self.content if isinstance(self.content, str) else [part_to_json(part) for part in self.content]
        optional_fields = {
            "tool_calls": [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ],
            "tool_call_id": self.call_id,
            "name": self.name,
            "is_error": self.is_error,
            "original": self.original and self.original.to_json(),
        }
        fields = {"role": self.role, "content": content} | {key: item for key, item in optional_fields.items() if item}
        return fields if self.sources is None else fields | {"sources": list(map(list, self.sources))}

    @classmethod
    def from_json(cls, value: Message | Mapping[str, Any]) -> Message:
        """Convert a Chat Completions dict, such as the result of `to_json`.

        Args:
            value: The dict, or a `Message`, which is returned unchanged.

        Returns:
            The message.

        Raises:
            ValueError: The role, a content part or a tool call is invalid.
        """
        if isinstance(value, Message):
            return value
        if not isinstance(value, Mapping) or value.get("role") not in list(ROLES):
            raise ValueError(f"A message must be a dict whose `role` is one of {', '.join(ROLES)}, not {value!r:.100}.")
        content, original = value.get("content") or "", value.get("original")
        if not isinstance(content, str | list | tuple):
            content = [content]
        return cls(
            ROLES[value["role"]],
            content if isinstance(content, str) else tuple(map(_parse_part, content)),
            tuple(map(_parse_call, value.get("tool_calls") or ())),
            value.get("tool_call_id") or "",
            value.get("name") or "",
            bool(value.get("is_error")),
            msgspec.convert(original, ProviderPayload) if original else None,
            msgspec.convert(value["sources"], tuple[tuple[str, str, str, str], ...]) if "sources" in value else None,
        )


def part_to_json(part: Part) -> dict[str, Any]:
    """Return `part` as a Chat Completions content part."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": part.url}}


def _parse_part(part: object) -> Part:
    match part:
        case str() | Media():
            return part
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            return Media.from_url(url)
        case {"type": "file", "file": {"file_data": str(url)} as file}:
            return msgspec.structs.replace(Media.from_url(url, PDF), name=file.get("filename") or "")
    raise ValueError(
        f"A `content` part must be a string, a Media, or a dict of type text, image_url or file, not {part!r:.100}."
    )


def _parse_call(call: object) -> Call:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": arguments}}:
            return Call(id, name, arguments if isinstance(arguments, str) else format_json(arguments))
    raise ValueError(f"A tool call must have `id`, `function.name` and `function.arguments`, not {call!r:.100}.")


type Actions = Sequence[Action]  # an alias is evaluated lazily, so defining `Request` does not import `Action`


class Request(msgspec.Struct, frozen=True):
    """The input of one model call.

    Attributes:
        messages: The conversation.
        actions: The actions that the model may call. Reuse the same objects across requests: their encoding is cached.
        instructions: The system prompt.
        required: Whether to ask for a call instead of text. Not every provider can guarantee one.
        stream: Whether to yield `Delta`s before the `Reply`.
        cache: Whether later requests will extend this one, so that a write to the provider's prompt cache pays off.
    """

    messages: Sequence[Message]
    actions: Actions = ()
    instructions: str = ""
    required: bool = False
    stream: bool = False
    cache: bool = False


class Usage(msgspec.Struct, frozen=True):
    """Token counts, which can be added with `+`.

    Attributes:
        input_tokens: Input tokens, including `cached_tokens` and `cache_write_tokens`.
        output_tokens: Output tokens, including `reasoning_tokens`.
        cached_tokens: Input tokens read from the provider's cache.
        reasoning_tokens: Output tokens used for reasoning.
        requests: The number of model calls.
        cache_write_tokens: Input tokens written to the provider's cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    requests: int = 1
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """The sum of `input_tokens` and `output_tokens`."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.requests + other.requests,
            self.cache_write_tokens + other.cache_write_tokens,
        )


NO_USAGE = Usage(requests=0)


class Reply(msgspec.Struct, frozen=True):
    """The complete output of one model call.

    Attributes:
        message: The assistant message. The ids of its calls are unique in the conversation.
        usage: The token counts.
        finish: `stop`, `length` (the token limit was reached) or `interrupted`.
        in_text: Whether the model lacks tool calling, so that calls must be parsed from the message's text.
        model: The `provider/name` of the model that replied.
        ambiguity: If the reply is `interrupted` because its stream has more than one interpretation, the reason.
    """

    message: Message
    usage: Usage = Usage()
    finish: Finish = "stop"
    in_text: bool = False
    model: str = ""
    ambiguity: str = ""

    @property
    def cut_off(self) -> bool:
        """Whether the reply ended early. If so, its calls must not run and its text is not an answer."""
        return self.finish != "stop"


class Delta(msgspec.Struct, frozen=True, gc=False):
    """An increment of a streamed reply, for display. Only the final `Reply` is authoritative.

    Attributes:
        text: The new text, or the new part of a call's arguments.
        call: The index of that call, in order of first appearance; None for text.
        name: The name of that call's action.
    """

    text: str
    call: int | None = None
    name: str = ""


class Responder(ABC):
    """The base class of every model."""

    @abstractmethod
    def respond(self, io: IOBackend, request: Request, /) -> AsyncGenerator[Delta | Reply]:
        """Call the model. Closing the generator closes the connection.

        Args:
            io: The only object that an implementation may await, so that it serves both sync and async callers.
            request: The input.

        Yields:
            `Delta`s if `request.stream` is set, then one `Reply`.

        Raises:
            ModelError: The model produced no usable reply.
        """

    async def reply(self, io: IOBackend, request: Request) -> Reply:
        """Call `respond` with the same arguments, and return only its `Reply`."""
        async for event in self.respond(io, request):
            last_event = event
        assert isinstance(last_event, Reply)
        return last_event


class ModelOptions(TypedDict, total=False):
    """The keyword arguments of `Model`. None is equivalent to omitting an option."""

    base_url: str | None
    api_key: str | None
    credentials: Any
    region: str | None
    project: str | None
    headers: Mapping[str, str] | None
    proxy: str | None
    ca_bundle: str | os.PathLike[str] | None
    timeout: float | None
    retries: int | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    reasoning_effort: str | None
    extra_body: Mapping[str, Any] | None
    tool_calling: bool | None
    strict: bool | None
