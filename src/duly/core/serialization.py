"""JSON that keeps every digit, traversal of JSON values, and masking of sensitive arguments."""

from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec
lazy from pydantic_core import to_jsonable_python

lazy from duly.core.results import convert_or_omit

MASK = "********"
MIN_SECRET_LENGTH = 3  # a shorter value would match inside unrelated text, and the masks would then reveal it

type JsonPath = tuple[str | int, ...]


def parse_json_float(text: str) -> float | Decimal:
    """Parse a JSON number that has a point or an exponent: as a float, or as a Decimal if a float would lose digits."""
    number = float(text)
    shortest = repr(number)
    if shortest == text:
        return number
    exact = Decimal(text)
    return number if Decimal(shortest) == exact else exact


encode_json = msgspec.json.Encoder(decimal_format="number").encode
decode_json = msgspec.json.Decoder(float_hook=parse_json_float).decode


def format_json(value: Any) -> str:
    """Return JSON values as compact text. A Decimal is written as a number."""
    return encode_json(value).decode()


def split_preview(preview: Any) -> list[str]:
    """Return a preview, given as JSON values, as lines: those of a text, or one for each entry of a dict."""
    if isinstance(preview, dict):
        return [f"{name}: {format_json(value)}" for name, value in preview.items()]
    if isinstance(preview, str):
        return preview.replace("\r\n", "\n").rstrip("\n").split("\n")
    return [] if preview is None else [format_json(preview)]


def to_json_values(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """Convert arguments, facts or an output to JSON values. For a tool's result, use `serialize_result`.

    A Decimal becomes a string, bytes become base64, and a `SecretStr` stays masked. Fingerprints in the ledger are
    hashes of this form, so it must not change.

    Args:
        value: Any Python value.
        fallback: Converts an object that pydantic cannot serialize. By default, `convert_or_omit`.
    """
    return to_jsonable_python(value, fallback=fallback or convert_or_omit, bytes_mode="base64", inf_nan_mode="null")


def iter_leaves(value: Any) -> Iterator[tuple[JsonPath, Any]]:
    """Yield the path and value of everything in `value` that is not a mapping, list or tuple, in document order."""
    stack: list[tuple[JsonPath, Any]] = [((), value)]
    while stack:
        path, item = stack.pop()
        if isinstance(item, list | tuple | Mapping):
            children = item.items() if isinstance(item, Mapping) else enumerate(item)
            stack += reversed([((*path, key), child) for key, child in children])
        else:
            yield path, item


class Mask:
    """A function over JSON values that masks the sensitive arguments of one call, by name and by value.

    Args:
        arguments: The call's arguments.
        sensitive: The names of those to mask, also where a result or a message repeats their values.
        *other_versions: The call's arguments before or after an edit, whose values are masked too.
    """

    def __init__(
        self, arguments: Mapping[str, Any], sensitive: Collection[str], *other_versions: Mapping[str, Any]
    ) -> None:
        self.names = sensitive
        values = (version.get(name) for name in sensitive for version in (arguments, *other_versions))
        leaves = (leaf for value in values for _, leaf in iter_leaves(to_json_values(value)))
        texts = {str(leaf) for leaf in leaves if leaf is not None and not isinstance(leaf, bool)}
        # A message may quote a value by its `repr`, which escapes line breaks, backslashes and quotes.
        spellings = {each for text in texts if len(text) >= MIN_SECRET_LENGTH for each in (text, repr(text)[1:-1])}
        self.secrets = sorted(spellings, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if not self.names:
            return value
        match value:
            case dict():
                return {self(key): MASK if key in self.names else self(item) for key, item in value.items()}
            case list() | tuple():
                return [self(item) for item in value]
            case str():
                for secret in self.secrets:
                    value = value.replace(secret, MASK)
                return value
            case _:
                return MASK if str(value) in self.secrets else value
