"""Parses literal values in lenient JSON or Python syntax. Nothing is evaluated."""

import json
import re
from typing import Any

from duly.actions.parsing.common import (
    MAX_DEPTH,
    ParseError,
    make_cut_off_error,
    make_depth_error,
    parse_float,
    parse_integer,
    parse_standard_json,
    unescape_string,
)

# Every quantifier in this package's patterns is possessive or bounded, which keeps the time linear.
# Two slashes before a lone number are a division, not a comment.
BLANK = r"\s*+(?:(?:\#[^\n]*+|//(?![ \t]*+[\d.]++[ \t]*+[-+*/,)}\]\r\n])[^\n]*+|/\*(?s:.*?)(?:\*/|\Z))\s*+)*+"
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_TOKEN = re.compile(
    rf"""{BLANK}(?:
      (?P<triple>[rRu]?(?:\"\"\"|'''))
    | (?P<plain>"[^"\\]*+"|'[^'\\]*+')
    | (?P<integer>[-+]?(?!0[0-9_]){_DIGITS}(?![.eE]))
    | (?P<real>[-+]?(?!0[0-9_])(?:{_DIGITS}(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?)
    | (?P<object>[{{｛]) | (?P<list>[\[［]) | (?P<tuple>[(（])
    | (?P<quote>[rRu]?["']|[“‘＂]|<escape>|<\|"\|>)
    | (?P<word>(?:[^\W\d]|\$)[\w$-]*+)
    | (?P<other>)
    )""",
    re.VERBOSE,
)
_STRING_BODIES = frozendict(
    {
        opener: re.compile(f"({body}){re.escape(closer)}", re.DOTALL)
        for opener, body, closer in [
            *((quote, rf"(?:[^{quote}\\]++|\\.)*+", quote) for quote in "\"'＂"),
            *((quote * 3, rf"(?:[^{quote}\\]++|\\.|{quote}(?!{quote * 2}))*+", quote * 3) for quote in "\"'"),
            *(
                (left, rf"(?:[^{left}{right}\\]++|\\.|{left}[^{left}{right}]*+{right})*+", right)
                for left, right in ("“”", "‘’")
            ),
            *((tag, ".*?", tag) for tag in ("<escape>", '<|"|>')),  # Gemma's quotes
        ]
    }
)
_CONSTANTS = frozendict({"true": True, "false": False, "null": None, "True": True, "False": False, "None": None})
_CLOSERS = frozendict({"object": "}｝", "list": "]］", "tuple": ")）"})
_BLANK = re.compile(BLANK)
_SIMPLE_KEY = re.compile(r"""("[^"\\]*+"|'[^'\\]*+'):""")
_COLON = re.compile(BLANK + "[:：]")
_COMMA = re.compile(f"{BLANK}([,，]{BLANK})?")
_TRUNCATED_TOKEN = re.compile(r"(?:[\w.+-]{0,130}+|/|<[^\s<>]{0,60}+(?: [^<>\n]{0,200}+)?)\s*+\Z")
_LITERALS_ONLY_HINT = "Write each value out, with no expression or variable, and escape any quote inside a string."
_MAX_NATIVE_ATTEMPTS = 2  # each attempt may copy the rest of the text


class LiteralReader:
    """A cursor over `text`. Each `read_` method advances `offset`, and raises `ParseError` on invalid syntax."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.offset = 0
        self._native_attempts_left = _MAX_NATIVE_ATTEMPTS

    def consume_if_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Advance past `pattern` and return its match, or return None if it does not match at `offset`."""
        match = pattern.match(self.text, self.offset)
        if match:
            self.offset = match.end()
        return match

    def consume_required(self, pattern: re.Pattern[str], expected: str) -> re.Match[str]:
        """Advance past `pattern`, or raise an error that names what was `expected`."""
        if match := self.consume_if_match(pattern):
            return match
        raise self.make_unexpected_error(expected)

    def make_unexpected_error(self, expected: str, hint: str = "Send the call again.") -> ParseError:
        """Return the error for the text at `offset`: `cut_off` if only a truncated token remains."""
        self.peek_character()
        if _TRUNCATED_TOKEN.match(self.text, self.offset):
            return make_cut_off_error(self.text)
        found = self.text[self.offset : self.offset + 20]
        return ParseError(f"Expected {expected}, but found {found!r}. {hint}")

    def peek_character(self) -> str:
        """Skip whitespace and comments, and return the next character, or an empty string at the end."""
        next_character = self.text[self.offset : self.offset + 1]
        if next_character in "#/" or next_character.isspace():
            self.consume_if_match(_BLANK)
            return self.text[self.offset : self.offset + 1]
        return next_character

    def read_container(self) -> Any:
        """Read the object or list at `offset`, with the native decoder if it is the last one in the text."""
        if self._native_attempts_left:
            self._native_attempts_left -= 1
            end = self.text.rfind("}" if self.text[self.offset] == "{" else "]") + 1
            value = parse_standard_json(self.text[self.offset : end])
            if value is not None:
                self.offset = end
                return value
        return self.read_value()

    def read_value(self, python: bool = False, depth: int = 0) -> Any:
        """Read one literal. With `python`, double-quoted strings use Python's escapes too."""
        token_type, token = self._read_token()
        if token_type == "plain":
            return token[1:-1]
        if token_type == "integer":
            return parse_integer(token)
        if token_type == "real":
            return parse_float(token)
        if token_type in _CLOSERS:
            if depth >= MAX_DEPTH:
                raise make_depth_error()
            return (
                self._read_object(python, depth + 1)
                if token_type == "object"
                else self._read_items(token_type, python, depth + 1)
            )
        if token_type in ("quote", "triple"):
            return self._read_string(token, python)
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        self.offset -= len(token)
        raise self.make_unexpected_error(
            "a finite number, a quoted string, true, false, null, a list or an object", _LITERALS_ONLY_HINT
        )

    def has_first_item(self, closers: str) -> bool:
        """Return whether an item follows an opening bracket. If none does, consume the closing bracket."""
        next_character = self.peek_character()
        if next_character and next_character in closers:
            self.offset += 1
            return False
        return True

    def has_next_item(self, closers: str) -> bool:
        """Return whether another item follows. Consumes the comma, or the closing bracket if none does."""
        match = _COMMA.match(self.text, self.offset)
        assert match
        self.offset = match.end()
        next_character = self.text[self.offset : self.offset + 1]
        if next_character and next_character in closers:
            self.offset += 1
            return False
        if not match[1]:
            raise self.make_unexpected_error(f"a comma or {closers[0]}", _LITERALS_ONLY_HINT)
        return True

    def _read_token(self) -> tuple[str, str]:
        match = _TOKEN.match(self.text, self.offset)
        assert match and match.lastgroup
        self.offset = match.end()
        return match.lastgroup, match[match.lastgroup]

    def _read_object(self, python: bool, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        has_item = self.has_first_item("}｝")
        while has_item:
            if simple_key := _SIMPLE_KEY.match(self.text, self.offset):
                key, self.offset = simple_key[1][1:-1], simple_key.end()
            else:
                key = self._read_key(python)
                self.consume_required(_COLON, "a colon")
            set_member(members, key, self.read_value(python, depth))
            has_item = self.has_next_item("}｝")
        return members

    def _read_key(self, python: bool) -> str:
        token_type, token = self._read_token()
        if token_type == "plain":
            return token[1:-1]
        if token_type in ("word", "integer"):
            return token
        if token_type in ("quote", "triple"):
            return self._read_string(token, python)
        self.offset -= len(token)
        raise self.make_unexpected_error("a key")

    def _read_items(self, token_type: str, python: bool, depth: int) -> list[Any]:
        items = []
        closers = _CLOSERS[token_type]
        has_item = self.has_first_item(closers)
        while has_item:
            items.append(self.read_value(python, depth))
            if token_type == "tuple" and len(items) == 1 and self.peek_character() not in ",，":
                raise self.make_unexpected_error("a comma", _LITERALS_ONLY_HINT)  # (5) is not a tuple
            has_item = self.has_next_item(closers)
        return items

    def _read_string(self, opener: str, python: bool) -> str:
        quote = opener.lstrip("rRu")
        match = self.consume_if_match(_STRING_BODIES[quote])
        if not match:
            raise ParseError("A string is not closed. Send the call again, whole.", "cut_off", len(self.text))
        body = match[1]
        if "\\" not in body or opener[0] in "rR<":
            return body
        return unescape_string(body, python or quote[0] == "'")


def parse_literal(text: str) -> Any:
    """Parse `text` as exactly one value."""
    reader = LiteralReader(text)
    try:
        value = reader.read_container() if reader.peek_character() in ("{", "[") else reader.read_value()
        if reader.peek_character():
            raise ParseError(
                f"{text[reader.offset : reader.offset + 20]!r} follows a complete value. Send one value only."
            )
    except ParseError as error:
        error.offset = None  # `text` is often a substring of the reply, so the offset would be wrong
        raise
    return value


def set_member(members: dict[str, Any], key: str, value: Any) -> None:
    """Set `members[key]`. Raises `ParseError` if the key already has a different value."""
    if key in members and encode_canonical(members[key]) != encode_canonical(value):
        raise ParseError(f"The key {key[:80]!r} is given twice with different values. Give it once.", "duplicate_key")
    members[key] = value


def encode_canonical(value: Any) -> str:
    """Return text that is equal for equal JSON values. Python's `==` would treat `True` as equal to 1."""
    return json.dumps(value, sort_keys=True, default=repr)
