"""Incremental parsing of a reply while it streams: an agent's visible text, and the partial values of `stream`."""

import re
from json import JSONDecoder
from typing import Any

from duly.actions import OutputAction
from duly.actions.parsing import ReasoningFilter
from duly.core.serialization import parse_json_float
from duly.models import Delta

NO_VALUE = sentinel("NO_VALUE")

CALL_MARKUP_START_CHARACTERS = "<{[]`✿◁"
ACTION_NAME_KEYS = ("action", "name")

COPIED_SLOTS_PER_CHARACTER = 64  # a slot is one item of a container, or eight characters of a string
MAX_DEPTH = 200
MAX_TOKEN_LENGTH = 500

_TOKEN = re.compile(r'[\s,:]*(?:([\[\]{}"])|([^\s,:\[\]{}"]+))?')
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# Matches complete characters only, so an escape or a surrogate pair that is split across chunks stays buffered.
_STRING_CHARACTERS = re.compile(
    r'((?:[^"\\]++|\\["\\/bfnrt]|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*+)'
    r'("?)'
)
_CONSTANTS = frozendict(true=True, false=False, null=None)
_decode_string = JSONDecoder(strict=False).decode


class VisibleTextFilter:
    """Passes on an agent's streamed text, unless it starts like call markup: that must be parsed whole first."""

    def __init__(self) -> None:
        self._reasoning_filter = ReasoningFilter()
        self._is_suppressed: bool | None = None

    def feed(self, text: str) -> str:
        text = self._reasoning_filter.feed(text)
        if text and self._is_suppressed is None:
            self._is_suppressed = text[0] in CALL_MARKUP_START_CHARACTERS
        return "" if self._is_suppressed else text

    @property
    def has_emitted(self) -> bool:
        return self._is_suppressed is False


class PartialOutputParser:
    """Produces the partial values of one reply to `stream`, whether it is a native tool call or text."""

    def __init__(self, action: OutputAction) -> None:
        self._action = action
        self._reasoning_filter = ReasoningFilter()
        self._parser = PartialJSON()
        self._call_index: int | None = None
        self._has_json_text = False

    def feed(self, delta: Delta) -> Any:
        """Return the next partial value, or `NO_VALUE`."""
        if delta.call is None:
            if self._call_index is not None:
                return NO_VALUE
            return self._feed_text(self._reasoning_filter.feed(delta.text))
        if self._call_index is None:
            self._call_index, self._parser = delta.call, PartialJSON()
        if delta.call != self._call_index:
            return NO_VALUE
        arguments = self._parser.feed(delta.text)
        return _unwrap_value(arguments) if self._action.is_wrapped else arguments

    def _feed_text(self, text: str) -> Any:
        if not self._has_json_text:
            if not (start := re.search(r"[{\[]", text)):
                return NO_VALUE
            self._has_json_text, text = True, text[start.start() :]
        value = self._parser.feed(text)
        if not isinstance(value, dict):
            return value if self._action.is_wrapped else NO_VALUE
        key, name = next(iter(value.items()), ("action", ""))
        if key in ACTION_NAME_KEYS and isinstance(name, str) and self._action.name.startswith(name):
            value = value.get("arguments", NO_VALUE)
        return _unwrap_value(value) if self._action.is_wrapped else value


def _unwrap_value(arguments: Any) -> Any:
    return arguments.get("value", NO_VALUE) if isinstance(arguments, dict) else NO_VALUE


class PartialJSON:
    """Parses one JSON object or array incrementally and returns snapshots of it, in time linear in its length.

    A complete value is never mutated, so snapshots share it, and only the open containers are copied. A snapshot is
    skipped until enough text has arrived to amortize that copy. Invalid text ends the snapshots and raises nothing.
    """

    def __init__(self) -> None:
        self._containers: list[Any] = []  # the open ones, outermost first
        self._keys: list[str | None] = []  # for each container, the key whose value is being parsed
        self._string_parts: list[str] | None = None
        self._is_key = False  # whether the open string is a key
        self._string_length = 0
        self._open_slot_count = 0
        self._buffer = ""
        self._root: Any = NO_VALUE
        self._is_finished = False
        self._has_changed = False
        self._copy_budget = 0

    def feed(self, text: str) -> Any:
        """Parse `text`, and return a snapshot or `NO_VALUE`. An incomplete number is omitted: 19 may become 199."""
        if self._is_finished:
            return NO_VALUE
        self._copy_budget += COPIED_SLOTS_PER_CHARACTER * len(text)
        try:
            self._parse_text(self._buffer + text)
        except ValueError:
            self._is_finished = True
            return NO_VALUE
        if not self._has_changed or (
            self._copy_budget < self._open_slot_count + self._string_length // 8 and not self._is_finished
        ):
            return NO_VALUE
        self._has_changed, self._copy_budget = False, 0
        return self._root if self._is_finished else self._take_snapshot()

    def _parse_text(self, text: str) -> None:
        offset, end = 0, len(text)
        while offset < end and not self._is_finished:
            if self._string_parts is not None:
                offset = self._parse_string(text, offset, self._string_parts)
                if self._string_parts is not None:
                    break
                continue
            token = _TOKEN.match(text, offset)
            assert token is not None
            delimiter, literal = token.groups()
            offset = token.end()
            if delimiter == '"':
                self._string_parts, self._is_key = [], self._expects_key()
            elif delimiter in ("{", "["):
                self._open_container({} if delimiter == "{" else [])
            elif delimiter:
                self._close_container()
            elif literal and offset == end:
                offset -= len(literal)
                break
            elif literal:
                self._add_value(_parse_literal(literal))
        self._buffer = text[offset:]
        if end - offset > MAX_TOKEN_LENGTH and not self._is_finished:
            raise ValueError("a token is longer than MAX_TOKEN_LENGTH")

    def _parse_string(self, text: str, offset: int, parts: list[str]) -> int:
        """Parse up to the closing quote, the end of `text` or an incomplete escape, and return the next offset."""
        characters = _STRING_CHARACTERS.match(text, offset)
        assert characters is not None
        part, closing_quote = characters.groups()
        if part:
            parts.append(_decode_string(f'"{part}"') if "\\" in part else part)
            self._string_length += len(part)
            self._has_changed |= not self._is_key
        if closing_quote:
            self._string_parts, self._string_length = None, 0
            if self._is_key:
                self._keys[-1] = "".join(parts)
            else:
                self._add_value("".join(parts), is_change=not parts)
        return characters.end()

    def _expects_key(self) -> bool:
        if not self._containers:
            raise ValueError("the root is neither an object nor an array")
        return self._keys[-1] is None and type(self._containers[-1]) is dict

    def _open_container(self, container: Any) -> None:
        if len(self._containers) >= MAX_DEPTH or (self._containers and self._expects_key()):
            raise ValueError("a container is deeper than MAX_DEPTH, or in the position of a key")
        self._containers.append(container)
        self._keys.append(None)
        self._has_changed = True

    def _close_container(self) -> None:
        if not self._containers:
            raise ValueError("no container is open")
        container = self._containers.pop()
        self._keys.pop()
        self._open_slot_count -= len(container)
        if self._containers:
            self._add_value(container, is_change=False)
        else:
            self._root, self._is_finished = container, True

    def _add_value(self, value: Any, is_change: bool = True) -> None:
        if self._expects_key():
            raise ValueError("expected a key")
        if (key := self._keys[-1]) is None:
            self._containers[-1].append(value)
        else:
            self._containers[-1][key] = value
            self._keys[-1] = None
        self._open_slot_count += 1
        self._has_changed = self._has_changed or is_change

    def _take_snapshot(self) -> Any:
        value: Any = NO_VALUE
        if self._string_parts and not self._is_key:
            value = "".join(self._string_parts)
            self._string_parts = [value]
        depth = len(self._containers)
        while depth:
            depth -= 1
            container = self._containers[depth].copy()
            if value is not NO_VALUE:
                if (key := self._keys[depth]) is None:
                    container.append(value)
                else:
                    container[key] = value
            value = container
        return value


def _parse_literal(literal: str) -> Any:
    if literal in _CONSTANTS:
        return _CONSTANTS[literal]
    if len(literal) > MAX_TOKEN_LENGTH or not (number := _NUMBER.fullmatch(literal)):
        raise ValueError("invalid literal")
    try:
        return parse_json_float(literal) if number.lastindex else int(literal)
    except ArithmeticError:
        raise ValueError("the number is out of range") from None
