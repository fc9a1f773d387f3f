"""Shared by the parser's modules: limits and errors, action lookup, exact scalars and the native JSON decoder."""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import jiter
import msgspec

from duly.actions.types import Action
from duly.core import Problem, Proposal, Rejected
from duly.core.serialization import parse_json_float

MAX_REPLY_CHARACTERS = 16 * 2**20
MAX_DEPTH = 200  # this and MAX_DIGITS equal the native decoder's limits, so that both parsers agree
MAX_DIGITS = 4300

_SURROGATE = re.compile("[\ud800-\udfff]")

ENVELOPE = '{"action": "<name>", "arguments": {...}}'

ActionLookup = Callable[[str], Action | None]
# Some models escape underscores, as for Markdown.
NAME = r"(?:[^\W\d]|\\_)(?:[\w.-]|\\_){0,127}+"
_NAMES = re.compile(r"[\w.-]++")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|N\{[\w -]{1,90}\}|[0-7]{1,3}|.)", re.DOTALL)
_COMMON_ESCAPES = frozendict(
    {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {character: character for character in "\\\"'“”‘’＂"}
)
_JSON_ESCAPES = _COMMON_ESCAPES | {"/": "/"}
_PYTHON_ESCAPES = _COMMON_ESCAPES | {"a": "\a", "v": "\v", "\n": ""}
_LONG_TEXT_BYTES = 4096
_DIGIT_MASK = bytes.maketrans(b"123456789.+-E", b"000000000000e")


class ParseError(Exception):
    """A reason why text is not a call. `offset` is the position at which parsing stopped."""

    def __init__(self, message: str, code: str = "malformed_call", offset: int | None = None) -> None:
        self.message = message
        self.code = code
        self.offset = offset

    def to_rejection(self, text: str) -> Rejected:
        """Convert to a `syntax` rejection whose message gives the position in `text`."""
        location = ""
        if self.offset:
            line = text.count("\n", 0, self.offset) + 1
            location = f" (Line {line}, after {text[max(0, self.offset - 40) : self.offset]!r}.)"
        return Rejected("syntax", [Problem(self.code, self.message + location)])


def make_cut_off_error(text: str) -> ParseError:
    return ParseError("The text ends inside a call or a list of calls. Send it again, whole.", "cut_off", len(text))


def make_depth_error() -> ParseError:
    return ParseError(f"Values are nested more than {MAX_DEPTH} deep. Send a flatter value.", "too_large")


def make_number_error() -> ParseError:
    return ParseError(f"A number is out of range or has over {MAX_DIGITS} digits. Send it as a string.", "too_large")


def check_reply_size(text: str) -> None:
    """Raise `Rejected` if `text` is longer than `MAX_REPLY_CHARACTERS`."""
    if len(text) > MAX_REPLY_CHARACTERS:
        message = f"The reply is longer than the limit of {MAX_REPLY_CHARACTERS:,} characters. Send less at once."
        raise ParseError(message, "too_large").to_rejection(text)


def check_surrogates(text: str) -> None:
    """Raise `ParseError` if `text` contains a lone surrogate."""
    if not text.isascii() and (surrogate := _SURROGATE.search(text)):
        raise ParseError(
            "The text contains a lone surrogate, which is not a valid character.", offset=surrogate.start()
        )


def resolve_action(name: str, find: ActionLookup) -> Action | None:
    """Return the declared action that `name` refers to, ignoring Markdown escapes and a `functions.` prefix."""
    return find(name) or find(_normalize_name(name))


def make_proposal(name: str, arguments: dict[str, Any], find: ActionLookup) -> Proposal:
    """Return a proposal under the action's declared name, or under the normalized `name` if it is undeclared."""
    action = resolve_action(name, find)
    return Proposal(action.name if action else _normalize_name(name), arguments)


def mentions_action(text: str, find: ActionLookup) -> bool:
    """Return whether any word of `text` is a declared action's name."""
    return any(resolve_action(name, find) for name in set(_NAMES.findall(text.replace("\\_", "_"))))


def _normalize_name(name: str) -> str:
    return name.replace("\\_", "_").removeprefix("functions.")


def parse_integer(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise make_number_error()
    return int(text)


def parse_float(text: str) -> float | Decimal:
    # A short literal with a large exponent can expand to very many digits.
    """Return a float, or a `Decimal` if a float would lose digits."""
    exponent = text.lower().partition("e")[2]
    if len(text) > MAX_DIGITS or len(exponent.lstrip("+-0")) > 3 or math.isinf(float(text)):
        raise make_number_error()
    return parse_json_float(text)


def unescape_string(body: str, python: bool) -> str:
    """Decode the escapes in a string literal's `body`: Python's if `python` is true, otherwise JSON's."""
    try:
        text = _ESCAPE.sub(_decode_python_escape if python else _decode_json_escape, body)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins the halves of a surrogate pair
    except ValueError, KeyError, OverflowError:
        raise ParseError("A string has an escape that is not a valid character. Write the character itself.") from None


def _decode_json_escape(match: re.Match[str]) -> str:
    escape = match[1]
    if escape in _JSON_ESCAPES:
        return _JSON_ESCAPES[escape]
    if escape[0] == "u":
        return chr(int(escape[1:], 16))
    # Keeping the backslash would be a guess: in "C:\data\new" the second one would still become a line break.
    raise ParseError(f"{match[0]} is not an escape in JSON. Write a backslash as two.")


def _decode_python_escape(match: re.Match[str]) -> str:
    escape = match[1]
    if escape in _PYTHON_ESCAPES:
        return _PYTHON_ESCAPES[escape]
    if escape[0] in "uxU":
        return chr(int(escape[1:], 16))
    if escape[0] == "N":
        return unicodedata.lookup(escape[2:-1])
    return chr(int(escape, 8)) if escape[0] in "01234567" else match[0]


_decode_exactly = msgspec.json.Decoder(float_hook=parse_float).decode


def parse_standard_json(text: str) -> Any:
    """Parse `text` with native code, to the same value that `LiteralReader` returns.

    Returns None if `text` is not standard JSON or has a duplicate key. Raises `ParseError` if it exceeds a limit.
    """
    try:
        data = text.encode()
        value = jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        # LiteralReader would raise the same error for an exceeded limit, but seconds later.
        if str(error).startswith("recursion limit"):
            raise make_depth_error() from None
        if str(error).startswith("number out of range"):
            raise make_number_error() from None
        return None
    if len(data) > _LONG_TEXT_BYTES and _is_small_and_float_free(value):
        return value
    # A float is exact up to 15 digits, unless the exponent has three. Only other numbers need the slower decoder.
    # A sign is masked as a digit, which saves a search and can only cause an unnecessary second pass.
    masked = data.translate(_DIGIT_MASK).decode()
    if "0000000000000000" in masked or "0e000" in masked:
        try:
            return _decode_exactly(data)
        except ValueError:
            return None
    return value


def _is_small_and_float_free(value: Any) -> bool:
    """Return whether `value` has few items and no floats, so that its long text need not be searched for numbers."""
    values = [value]
    for item in values:
        if isinstance(item, dict | list):
            if len(values) + len(item) > 32:
                return False
            values += item.values() if isinstance(item, dict) else item
    return not any(isinstance(item, float) for item in values)
