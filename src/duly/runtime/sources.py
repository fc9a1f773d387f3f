"""The sources of a conversation: the texts in it that did not come from the model, and an index of them.

Nothing is parsed or indexed until a call has a value to check, and then each source is indexed once.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, NamedTuple

from duly.core.results import RECORD_MARKER, REJECTION_PREFIX, format_result
from duly.core.serialization import decode_json, format_json
from duly.runtime.tokens import Occurrence, TokenIndex, compute_key, iter_urls, list_addresses
from duly.tools import Tool

CONTINUATION_PREFIX = '{"status":"resumed",'
QUESTION_ACTION = "ask_user"

STRING_SEPARATOR = "\0"
MAX_OPERATION_IDS_PER_RESULT = 20
MAX_CACHED_INDEXES = 64
MAX_CACHED_LENGTH = 32_000_000  # the characters in the sources of all cached indexes

_ENVELOPE_KEYS = ("status", "value", "arguments", "proposed_arguments")
_OPERATION_ID = r"op_[0-9a-f]{25}"
_TRUNCATED_JSON = r"(?s)[\[{].*… \[cut: [\d,]+ of [\d,]+ characters are left out\]"
_JSON_TOKEN = r'(?s)\s*(?:("(?:[^"\\]|\\.)*+"|-?\d[\d.eE+-]*+(?=\s*[,\]}]))|[\[\]{},:]|true|false|null)'
_STATUS_ONLY_RESULT = r'\{"status":"success"(,"transferred_to":"[^"]*")?\}'

type Scalar = str | int | float | Decimal
type ToolFinder = Callable[[str], Tool[..., Any] | None]
type ChatMessage = Mapping[str, Any]


class Source(NamedTuple):
    """One text that a value can come from. Stored runs and histories hold it as a list of its four strings.

    Attributes:
        role: `system`, `user`, `tool`, or `error` for the result of a call that failed.
        name: For a result, the tool's name.
        arguments: For a result, the JSON text of its call's arguments.
        text: The message's text.
    """

    role: str
    name: str
    arguments: str
    text: str


class SourceReader:
    """Extracts the sources from consecutive Chat Completions messages, and pairs each result with its call."""

    def __init__(self) -> None:
        self._calls: defaultdict[str, list[Mapping[str, Any]]] = defaultdict(list)

    def iter_sources(self, messages: Iterable[ChatMessage]) -> Iterator[Source]:
        for message in messages:
            role = message["role"]
            if (retained := message.get("sources")) is not None:  # they replace a summary or a delegate's output
                yield from (Source(*source) for source in retained)
            elif role == "assistant":
                if calls := message.get("tool_calls"):
                    self._calls.clear()
                    for call in reversed(calls):  # a provider's ids can be empty or repeat
                        self._calls[call.get("id") or ""].append(call.get("function") or {})
            elif role == "tool":
                calls = self._calls[message.get("tool_call_id") or ""]
                call = calls.pop() if len(calls) > 1 else calls[0] if calls else {}
                name, arguments = call.get("name") or message.get("name") or "", _get_text(call.get("arguments"))
                yield Source("error" if message.get("is_error") else "tool", name, arguments, _get_content(message))
            elif role != "user":
                yield Source("system", "", "", _get_content(message))
            elif RECORD_MARKER in (text := _get_content(message)):
                yield from _iter_noted_results(text)
            elif not text.startswith((REJECTION_PREFIX, CONTINUATION_PREFIX)):
                yield Source("user", "", "", text)


def _get_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else format_result(value)


def _get_content(message: ChatMessage) -> str:
    content = message.get("content")
    if isinstance(content, list | tuple):
        texts = [part if isinstance(part, str) else _get_part_text(part) for part in content]
        if None not in texts:
            return "\n".join(filter(None, texts))
    return _get_text(content)


def _get_part_text(part: object) -> str | None:
    """Return "" for an image or a file, and None if `part` is not a content part."""
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str()}:
            return ""
    return "" if hasattr(part, "media_type") else None


def _iter_noted_results(note: str) -> Iterator[Source]:
    """Yield the results of the writes in a note from duly. Its summary is the model's own text."""
    match _parse_json(note.partition(RECORD_MARKER)[2]):
        case {"writes": list(records)}:
            for record in records:
                if isinstance(record, dict):
                    name, arguments = _get_text(record.pop("action", "")), _get_text(record.pop("arguments", ""))
                    yield Source("tool", name, arguments, format_json(record))


def _parse_json(text: str) -> Any:
    """Return `text` decoded, or unchanged if it is not JSON. For JSON that duly truncated, return its whole scalars."""
    with suppress(ValueError, ArithmeticError, RecursionError):
        return decode_json(text)
    if re.fullmatch(_TRUNCATED_JSON, text):
        token, scalars, position = re.compile(_JSON_TOKEN), [], 0
        while match := token.match(text, position):
            scalars += [match[1]] if match[1] else []
            position = match.end()
        with suppress(ValueError, ArithmeticError):
            # The space keeps the incomplete string at the end from being a whole value.
            return [*decode_json(f"[{','.join(scalars)}]"), f"… {text[position:]}"]
    return text


def list_scalars(value: Any) -> list[Scalar]:
    """Return the strings and numbers in JSON values, keys included, in no particular order."""
    scalars: list[Scalar] = []
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            scalars += item
            stack += item.values()
        elif isinstance(item, list | tuple):
            stack += item
        elif isinstance(item, str | int | float | Decimal) and not isinstance(item, bool):
            scalars.append(item)
    return scalars


class ParsedResult:
    """The label of an indexed source. It knows which values the source only echoes from its call."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def arguments(self) -> Any:
        return _parse_json(self.source.arguments)

    @cached_property
    def _argument_index(self) -> tuple[set[str], TokenIndex[None]]:
        scalars, index = list_scalars(self.arguments), TokenIndex[None]()
        index.add_text(None, STRING_SEPARATOR.join(scalar for scalar in scalars if isinstance(scalar, str)))
        return set(map(compute_key, scalars)), index

    def is_echo(self, key: str) -> bool:
        keys, index = self._argument_index
        return key in keys or index.contains(key)


class SourceIndex:
    """Answers where a value occurs in a conversation. Hold `lock` while using it.

    Attributes:
        sources: The distinct sources, in order.
        text_length: The number of characters in them.
        has_result: Whether one of them is a tool result.
        confirmed_keys: The keys of the values that the requester has confirmed.
        unconfirmed_ids: The operations that its results name, and whose requester may have confirmed them.
    """

    def __init__(self, find_tool: ToolFinder) -> None:
        self.lock = threading.Lock()
        self.sources: dict[Source, None] = {}
        self.text_length = 0
        self.has_result = False
        self.unconfirmed_ids: set[str] = set()
        self.find_tool = find_tool
        self._unparsed: list[Source] = []
        self.confirmed_keys: set[str] = set()
        self._results_by_field: defaultdict[str, list[ParsedResult]] = defaultdict(list)
        self._user_text = TokenIndex[None]()
        self._trusted_text = TokenIndex[ParsedResult]()
        self._untrusted_text = TokenIndex[ParsedResult]()

    def add_sources(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if source not in self.sources:
                self.sources[source] = None
                self._unparsed.append(source)
                self.text_length += len(source.text) + len(source.arguments)
                self.has_result = self.has_result or _is_tool_result(source)

    def is_grounded(self, key: str, is_user_only: bool) -> bool:
        self._parse_sources()
        if key in self.confirmed_keys or self._user_text.contains(key):
            return True
        if is_user_only:
            return False
        results = self._results_by_field.get(key, ())
        return any(not result.is_echo(key) for result in results) or bool(_find_unechoed(self._trusted_text, key))

    def find_occurrence(self, key: str) -> Occurrence[ParsedResult] | None:
        """Return where a value that is not grounded occurs, or None if only the model has written it."""
        self._parse_sources()
        return _find_unechoed(self._untrusted_text, key) or _find_unechoed(self._trusted_text, key)

    def _parse_sources(self) -> None:
        for source in self._unparsed:
            if source.role == "user":
                self._user_text.add_text(None, source.text)
            elif source.role == "system":
                self._trusted_text.add_text(ParsedResult(source), source.text)
            else:
                self._parse_result(source)
        self._unparsed.clear()

    def _parse_result(self, source: Source) -> None:
        self.unconfirmed_ids.update(re.findall(_OPERATION_ID, source.text)[-MAX_OPERATION_IDS_PER_RESULT:])
        value, is_success = _unwrap_result(source.text)
        scalars, result = dict.fromkeys(list_scalars(value)), ParsedResult(source)
        text = STRING_SEPARATOR.join(scalar if isinstance(scalar, str) else compute_key(scalar) for scalar in scalars)
        tool = self.find_tool(source.name)
        trust = "none" if source.role == "error" or not is_success else tool.options.trust if tool else "fields"
        if source.name == QUESTION_ACTION and trust != "none":
            self._user_text.add_text(None, text)
            return
        (self._trusted_text if trust == "all" else self._untrusted_text).add_text(result, text)
        for key in set(map(compute_key, scalars)) if trust != "none" else ():
            self._results_by_field[key].append(result)


def _is_tool_result(source: Source) -> bool:
    """A user's answer, a thought, a handoff and a rejected call have tool messages too, though no tool has run."""
    if source.role not in ("tool", "error") or source.name == QUESTION_ACTION:
        return False
    return not (source.text.startswith(REJECTION_PREFIX) or re.fullmatch(_STATUS_ONLY_RESULT, source.text))


def _unwrap_result(text: str) -> tuple[Any, bool]:
    """Return what a tool message says, without duly's own fields around it, and whether its call succeeded."""
    value = _parse_json(text)
    match value:
        case {"status": "rejected" | "pending" | "failure" | "unknown", "errors": list(errors)}:
            return [value.get("partial"), *(error for error in errors if not _is_grounding_error(error))], False
        case {"status": "pending", "next": str()}:
            return None, False
        case {"status": "success" | "accepted", "value": inner}:
            others = [item for name, item in value.items() if name not in _ENVELOPE_KEYS]
            return [_parse_json_text(inner), others], True
    return _parse_json_text(value), True


def _is_grounding_error(error: Any) -> bool:
    """Such an error quotes a value and its source, and must not become a source itself."""
    return isinstance(error, dict) and str(error.get("code")).startswith(("untrusted_", "ungrounded_"))


def _parse_json_text(value: Any) -> Any:
    """Decode a whole result that is JSON text. A field that is JSON text is not decoded: a stranger may write it."""
    match value:
        case {"result": str(text)} if len(value) == 1:  # the MCP SDK's wrapper for a result that is not an object
            return _parse_json_text(text)
        case str() if value.lstrip()[:1] in ("[", "{"):
            return _parse_json(value)
    return value


def _find_unechoed(index: TokenIndex[ParsedResult], key: str) -> Occurrence[ParsedResult] | None:
    return next((occurrence for occurrence in index.iter_occurrences(key) if not occurrence.label.is_echo(key)), None)


def compute_confirmed_keys(arguments: Mapping[str, Any]) -> set[str]:
    """Return the keys of the values that a person saw in `arguments`."""
    scalars = list_scalars(list(arguments.values()))
    texts = [scalar for scalar in scalars if isinstance(scalar, str)]
    addresses = [address for text in texts for address in (*list_addresses(text), *iter_urls(text))]
    return set(map(compute_key, (*scalars, *addresses)))


class Conversation:
    """What a call knows of its conversation.

    Args:
        messages: Chat Completions messages. It is `ctx.messages`.
        index: An index that the caller keeps up to date. By default one is built from `messages` on first use.
        unseen_values: What happens to a value that occurs in no source. "reject" is for a whole conversation.
            "confirm" and "allow" are for one whose user messages are not known, where such a value may be the user's:
            "confirm" holds a write's declared arguments, and "allow" holds nothing.
        load_older_sources: Adds to `index` the sources of earlier messages that `messages` lacks. It is called only for
            a value that the others do not ground.

    Attributes:
        has_read_messages: Whether a tool or a hook has read `ctx.messages`.
    """

    def __init__(
        self,
        messages: Sequence[ChatMessage] = (),
        index: SourceIndex | None = None,
        unseen_values: Literal["reject", "confirm", "allow"] = "reject",
        load_older_sources: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.load_older_sources = load_older_sources
        self._messages, self.unseen_values = messages, unseen_values
        self.has_read_messages = False
        self._index = index
        self._cache_entry: tuple[IndexCache, Hashable] | None = None
        self._lock = threading.Lock()

    def list_messages(self) -> list[Any]:
        return list(self._messages)

    def read_messages(self) -> list[Any]:
        self.has_read_messages = True
        return self.list_messages()

    def get_index(self, cache: IndexCache, owner: Hashable) -> SourceIndex:
        """Return the index of the sources. It continues one of `owner`'s from `cache`, if that has the earlier ones."""
        with self._lock:
            if self._index is None:
                sources = list(dict.fromkeys(SourceReader().iter_sources(self._messages)))
                key = (owner, next((source for source in sources if source.role == "user"), None))
                self._index, self._cache_entry = cache.take_index(key, sources), (cache, key)
            return self._index

    def release_index(self) -> None:
        """Return the index to its cache, when no call of this conversation is running."""
        if self._cache_entry and self._index:
            cache, key = self._cache_entry
            cache.put_index(key, self._index)
            self._index = self._cache_entry = None


# For a call whose arguments were checked when it was proposed.
ALREADY_CHECKED = Conversation(index=SourceIndex(lambda _: None), unseen_values="allow")


class IndexCache:
    """The indexes of recent conversations, for callers that pass all the messages with each call.

    An index is removed while it is in use, so two conversations that start alike never share one.
    """

    def __init__(self, find_tool: ToolFinder) -> None:
        self._find_tool = find_tool
        self._indexes: dict[Hashable, SourceIndex] = {}
        self._lock = threading.Lock()

    def take_index(self, key: Hashable, sources: list[Source]) -> SourceIndex:
        with self._lock:
            index = self._indexes.pop(key, None)
        if index is None or list(index.sources) != sources[: len(index.sources)]:
            index = SourceIndex(self._find_tool)
        index.add_sources(sources[len(index.sources) :])
        return index

    def put_index(self, key: Hashable, index: SourceIndex) -> None:
        with self._lock:
            self._indexes[key] = index
            evict_oldest_indexes(self._indexes, MAX_CACHED_INDEXES, MAX_CACHED_LENGTH)


def evict_oldest_indexes[K](indexes: dict[K, SourceIndex], max_count: int, max_length: int) -> None:
    """Delete the first entries of `indexes` until the rest fit the limits. The last one is always kept."""
    length = sum(index.text_length for index in indexes.values())
    while len(indexes) > 1 and (len(indexes) > max_count or length > max_length):
        length -= indexes.pop(next(iter(indexes))).text_length


def parse_messages(messages: Conversation | Iterable[Any] | None) -> Conversation | None:
    """Convert the `messages` argument of `Runtime.execute`. An SDK's message objects are accepted too.

    Raises:
        TypeError: `messages` is not a list.
        ValueError: An item is not a Chat Completions message.
    """
    if messages is None or isinstance(messages, Conversation):
        return messages
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise TypeError(f"`messages` must be a list of Chat Completions messages, not a {type(messages).__name__}.")
    return Conversation([_parse_message(index, message) for index, message in enumerate(messages)])


def _parse_message(index: int, message: Any) -> ChatMessage:
    if type(message) is not dict:
        if hasattr(message, "model_dump"):
            message = message.model_dump(mode="json", exclude_none=True)
        elif hasattr(message, "to_json"):
            message = message.to_json()
    match message:
        case {"role": "system" | "developer" | "user" | "assistant" | "tool", "tool_calls": [*calls]} if all(
            isinstance(call, Mapping) for call in calls
        ):
            return dict(message)
        case {"role": "system" | "developer" | "user" | "assistant" | "tool"} if not message.get("tool_calls"):
            if message["role"] == "user" and _has_tool_result_block(message.get("content")):
                raise ValueError(
                    f'messages[{index}] has a `tool_result` block. Pass each result as a message with the role "tool".'
                )
            return dict(message)
    raise ValueError(
        f"messages[{index}] is not a Chat Completions message: a dict whose `role` is system, developer, user, "
        "assistant or tool, and whose `tool_calls`, if any, are dicts."
    )


def _has_tool_result_block(content: object) -> bool:
    parts = content if isinstance(content, list) else ()
    return any(isinstance(part, Mapping) and part.get("type") == "tool_result" for part in parts)
