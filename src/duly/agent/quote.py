"""A field type for text that must occur in the source."""

from typing import Annotated, Any
from weakref import WeakKeyDictionary

from pydantic import AfterValidator, Field, TypeAdapter

from duly.agent.extraction_source import CURRENT_SOURCE
from duly.core.serialization import iter_leaves

_has_quote_by_action: WeakKeyDictionary[object, bool] = WeakKeyDictionary()


def _validate_quote(quote: str) -> str:
    source = CURRENT_SOURCE.get(None)
    if source is not None and source.finder.find_passage(quote) is None:
        raise ValueError("these words do not occur in the source; copy a passage exactly")
    return quote


Quote = Annotated[str, AfterValidator(_validate_quote), Field(description="A passage copied exactly from the source.")]
"""A string that occurs in the input, ignoring differences in whitespace. Outside duly it accepts any string."""


def has_quote(shape: Any, action: object) -> bool:
    """Return whether the type `shape` has a `Quote` at any depth. The result is cached by its output `action`."""
    if action not in _has_quote_by_action:
        leaves = iter_leaves(TypeAdapter(shape).core_schema)
        _has_quote_by_action[action] = any(leaf is _validate_quote for _, leaf in leaves)
    return _has_quote_by_action[action]
