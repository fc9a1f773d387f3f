"""Facts and previews are stored as JSON beside the types that JSON loses, so that every reader gets the same values."""

from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from duly.core.serialization import decode_json, encode_json, to_json_values
lazy from duly.core.results import convert_object

FACT_PARSERS: frozendict[str, Callable[[Any], Any]] = frozendict(
    Decimal=Decimal, UUID=UUID, date=date.fromisoformat, datetime=datetime.fromisoformat
)


def serialize_facts(facts: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Raises for an object with no JSON form, since a placeholder would hide a change from an approval."""
    if not facts:
        return {}, {}
    return decode_json(encode_json(to_json_values(_sort_sets(facts), convert_object))), _collect_types(facts) or {}


def load_facts(value: Any, types: Any) -> Any:
    if not types:
        return value
    if isinstance(types, str):
        return FACT_PARSERS[types](value)
    if isinstance(value, list):
        return [load_facts(item, types.get(str(index))) for index, item in enumerate(value)]
    return {key: load_facts(item, types.get(key)) for key, item in value.items()}


def _sort_sets(value: Any) -> Any:
    """A set's order differs between processes, which would make a fact appear to have changed."""
    if isinstance(value, Mapping):
        return {key: _sort_sets(item) for key, item in value.items()}
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def _collect_types(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): types for key, item in items if (types := _collect_types(item))}
    return type(value).__name__ if type(value) in (Decimal, UUID, date, datetime) else None
