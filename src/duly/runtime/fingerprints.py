"""Comparing calls: equal values, identical calls and similar calls. No I/O.

The hashes computed here are stored in the ledger, so the input of `compute_digest` must not change.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Set
from datetime import MAXYEAR, MINYEAR, UTC, datetime
from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from inspect import Parameter
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from duly.actions import Action
from duly.core.serialization import iter_leaves, to_json_values
from duly.ledger.limits import normalize_text
from duly.tools import Tool

IDENTIFIER_CHARACTER = re.compile(r"[\d@/._:-]")
WHITESPACE = re.compile(r"\s")
SENTENCE_PUNCTUATION = ".:,;!?"
# Scripts that have no spaces between words: Thai, Lao, Myanmar, Khmer, and Chinese and Japanese with their punctuation.
UNSPACED_SCRIPT = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u312f\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
ASCII_TOKEN = re.compile(r"[a-z\d]+(?:[@/._:-]+[a-z\d]+)*")
ID_FIELD_PATH = re.compile(r"(?:\A|[._])ids?(?:\.\d+)?\Z")


# Equal values


def compute_digest(*parts: Any) -> str:
    """Hash canonical values into 24 hexadecimal digits."""
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def canonicalize(value: Any) -> Any:
    """Return a form whose `ascii()` is the same for equal values, such as 199 and 199.00."""
    if value is None or type(value) in (str, bool, int):
        return value
    match value:
        case Enum():
            return canonicalize(value.value)
        case int() | float() | Decimal():
            return _canonicalize_number(value)
        case Mapping():
            return dict(sorted((format_value(key), canonicalize(item)) for key, item in value.items()))
        case list() | tuple():
            return [canonicalize(item) for item in value]
        case Set():
            return sorted(map(canonicalize, value), key=ascii)
        case datetime() if value.tzinfo and MINYEAR < value.year < MAXYEAR:  # outside this range UTC may overflow
            return value.astimezone(UTC).isoformat()
        case BaseModel():
            generated = {name for name, field in type(value).model_fields.items() if field.default_factory}
            return canonicalize(_remove_generated(dict(value), generated, dict.fromkeys(value.model_fields_set)))
        case _ if dataclasses.is_dataclass(value):
            return canonicalize({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        case _:
            return canonicalize(to_json_values(value))


def _canonicalize_number(value: float | Decimal) -> int | Decimal:
    number = Decimal(str(value))
    if not number.is_finite():
        return number
    if number == number.to_integral_value() and number.adjusted() < 4000:
        return int(number)
    sign, digits, exponent = number.as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")  # Decimal.normalize would round to the context's precision
    return Decimal(f"{'-' * sign}{significant}E{int(exponent) + len(digits) - len(significant)}")


def format_value(value: Any) -> str:
    """Format a value as part of a resource name. The number 7 and the string "7" name the same order."""
    return str(canonicalize(value))


def get_argument(arguments: Mapping[str, Any], path: str) -> Any:
    """Return the argument, or the part of one, at the dotted `path`; None if it is absent."""
    value: Any = arguments
    for name in path.split("."):
        if value is not None:
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return value


def select_arguments(tool: Tool[..., Any], arguments: Mapping[str, Any], proposed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that identify a call. `proposed` holds the arguments as they were before validation."""
    selected = _remove_generated(arguments, tool.generated_fields, proposed)
    for name in tool.options.ignore:
        selected.pop(name, None)
    return selected


def _remove_generated(
    values: Mapping[str, Any], generated: Collection[str], proposed: Mapping[str, Any]
) -> dict[str, Any]:
    """Remove what a default factory generated, such as a new UUID, which would make every retry a different call."""
    return {
        name: value if type(value) in (str, int) else _remove_generated_fields(value, proposed.get(name))
        for name, value in values.items()
        if name not in generated or (value and name in proposed)
    }


def _remove_generated_fields(value: Any, proposed: Any) -> Any:
    """A dataclass does not record which fields were set, so they are read from `proposed`."""
    if isinstance(value, list | tuple) and isinstance(proposed, list | tuple) and len(value) == len(proposed):
        return list(map(_remove_generated_fields, value, proposed, strict=True))
    if not dataclasses.is_dataclass(value):
        return value
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    generated = {field.name for field in dataclasses.fields(value) if _has_default_factory(field)}
    return _remove_generated(fields, generated, proposed if isinstance(proposed, Mapping) else fields)


def _has_default_factory(field: dataclasses.Field[Any]) -> bool:
    return field.default_factory is not dataclasses.MISSING or bool(getattr(field.default, "default_factory", None))


# Identical calls


class Fingerprint(NamedTuple):
    """Hashes of a call's tool and arguments.

    Attributes:
        value: Equal for identical calls. It omits defaults, so a new optional parameter does not change it.
        legacy_value: The hash that a ledger of format 5 holds, which includes defaults.
        explicit_defaults: A hash of the paths of nested model fields that were set to their defaults, or "". A tool can
            tell those from unset fields, so calls that differ only here may or may not be the same write.
    """

    value: str
    legacy_value: str
    explicit_defaults: str


def compute_fingerprint(tool: Tool[..., Any], arguments: Mapping[str, Any], proposed: Mapping[str, Any]) -> Fingerprint:
    selected, defaults = select_arguments(tool, arguments, proposed), _get_metadata(tool).defaults
    remover, compared = _DefaultRemover(), {}
    for name in sorted(selected):
        value = remover.remove_defaults(arguments[name], proposed.get(name), name)
        if name not in defaults or ascii(value) != defaults[name]:
            compared[name] = value
    digest = compute_digest(tool.name, compared)
    if len(compared) == len(selected) and not remover.found_fields:
        return Fingerprint(digest, digest, "")
    explicit_defaults = compute_digest(sorted(remover.explicit_paths)) if remover.explicit_paths else ""
    return Fingerprint(digest, compute_digest(tool.name, canonicalize(selected)), explicit_defaults)


class _DefaultRemover:
    """Canonicalises values, and removes the fields of models and dataclasses that hold their defaults."""

    def __init__(self) -> None:
        self.found_fields = False
        self.explicit_paths: list[str] = []

    def remove_defaults(self, value: Any, proposed: Any, path: str) -> Any:
        if value is None or type(value) in (str, bool, int):
            return value
        if isinstance(value, list | tuple):
            is_parallel = isinstance(proposed, list | tuple) and len(proposed) == len(value)
            pairs = enumerate(zip(value, proposed if is_parallel else [None] * len(value), strict=True))
            return [self.remove_defaults(item, source, f"{path}.{index}") for index, (item, source) in pairs]
        if isinstance(value, BaseModel):
            fields = self._select_model_fields(value, path)
        elif dataclasses.is_dataclass(value):
            fields = self._select_dataclass_fields(value, proposed)
        elif isinstance(value, Mapping):
            fields = {format_value(key): item for key, item in value.items()}
        else:
            return canonicalize(value)
        sources = proposed if isinstance(proposed, Mapping) else {}
        return {key: self.remove_defaults(fields[key], sources.get(key), f"{path}.{key}") for key in sorted(fields)}

    def _select_model_fields(self, model: BaseModel, path: str) -> dict[str, Any]:
        self.found_fields = True
        declared, fields = type(model).model_fields, {}
        for name, value in model:
            field = declared.get(name)
            if field is None or field.is_required():
                fields[name] = value
            elif name not in model.model_fields_set:
                continue
            elif value is None or (value if field.default_factory else not _is_equal(value, field.default)):
                fields[name] = value  # an explicit null is kept: in a patch it means "erase"
            else:
                self.explicit_paths.append(f"{path}.{name}")
        return fields

    def _select_dataclass_fields(self, instance: Any, proposed: Any) -> dict[str, Any]:
        self.found_fields = True
        fields = {}
        for field in dataclasses.fields(instance):
            value = getattr(instance, field.name)
            if _has_default_factory(field):
                is_stated = bool(value) and (not isinstance(proposed, Mapping) or field.name in proposed)
            else:
                is_stated = not _is_equal(value, getattr(field.default, "default", field.default))
            if is_stated:
                fields[field.name] = value
        return fields


def _is_equal(value: Any, default: Any) -> bool:
    return isinstance(value, bool) == isinstance(default, bool) and bool(value == default)


# Similar calls


def get_distinguishing_values(tool: Tool[..., Any], selected: Mapping[str, Any]) -> dict[str, str]:
    """Return the numbers, booleans, enum members, dates and identifiers in `selected`, by path.

    These are the values that a model does not change when it rewords a call. Dates are identifiers in canonical form.
    """
    enum_members = _get_metadata(tool).enum_members
    values: dict[str, str] = {}
    for name, argument in selected.items():
        values |= _collect_values(canonicalize(argument), name, enum_members.get(name, ()))
    return values


def _collect_values(value: Any, path: str, enum_members: Collection[str]) -> dict[str, str]:
    if isinstance(value, str):
        if value in enum_members:
            return {path: value}
        tokens = _extract_identifiers(value)
        # One wording may mention more identifiers than another, so only equal numbers of them are compared.
        return {path if len(tokens) == 1 else f"{path}#{len(tokens)}": " ".join(tokens)} if tokens else {}
    if isinstance(value, dict):
        children = [_collect_values(item, f"{path}.{key}", enum_members) for key, item in value.items()]
        return {child_path: text for child in children for child_path, text in child.items()}
    if isinstance(value, list):  # sorted, since a model may list the same items in another order
        items = [values for item in value if (values := _collect_values(item, "", enum_members))]
        common_paths = sorted(set(items[0]).intersection(*items)) if items else []
        items.sort(key=lambda item: ([item[common] for common in common_paths], sorted(item.items())))
        return {f"{path}.{index}{suffix}": text for index, item in enumerate(items) for suffix, text in item.items()}
    return {} if value is None else {path: str(value)}


def are_similar(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether two results of `get_distinguishing_values` agree at every path that both have."""
    return all(second.get(path, value) == value for path, value in first.items())


def get_identifiers(tool: Tool[..., Any], arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return what names a call's target, by path: identifiers in values and in dict keys, and integer `*_id` fields.

    The `arguments` need not be valid.
    """
    field_names, identifiers = _get_metadata(tool).field_names, {}
    for name in arguments.keys() - {*tool.options.ignore, *tool.generated_fields}:
        for keys, leaf in iter_leaves(canonicalize(arguments[name])):
            path = ".".join(map(str, (name, *keys)))
            if isinstance(leaf, str) and (tokens := _extract_identifiers(leaf)):
                identifiers[path] = " ".join(tokens)
            elif type(leaf) is int and ID_FIELD_PATH.search(path):
                identifiers[path] = str(leaf)
            for key in keys if leaf is not None else ():
                if isinstance(key, str) and key not in field_names and (tokens := _extract_identifiers(key)):
                    identifiers[f"{name}.<{key}>"] = " ".join(tokens)
    return identifiers


def have_different_targets(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether two results of `get_identifiers` show that their calls concern different things."""
    if set(first.values()).isdisjoint(second.values()):
        return bool(first and second)
    # An item of a list may be at another index in the other call.
    return any(second.get(path, text) != text and text not in second.values() for path, text in first.items())


def _extract_identifiers(text: str) -> list[str]:
    """Return `text`, normalised, if it is an identifier. In a script with no spaces, return the identifiers in it."""
    text = normalize_text(text).rstrip(SENTENCE_PUNCTUATION)
    if WHITESPACE.search(text):
        return []
    if text.isascii() or not UNSPACED_SCRIPT.search(text):
        return [text] if IDENTIFIER_CHARACTER.search(text) else []
    return sorted(set(filter(IDENTIFIER_CHARACTER.search, ASCII_TOKEN.findall(text))))


# What both comparisons need to know of a tool


class _ToolMetadata(NamedTuple):
    defaults: dict[str, str]  # by parameter, the `ascii()` of the default's canonical form
    enum_members: dict[str, set[str]]  # by parameter, the strings that its schema enumerates at any depth
    field_names: set[str]  # the properties that its schema declares at any depth


_METADATA: WeakKeyDictionary[Action, _ToolMetadata] = WeakKeyDictionary()


def _get_metadata(tool: Tool[..., Any]) -> _ToolMetadata:
    metadata = _METADATA.get(tool.action)
    if metadata is None:
        schema = tool.action.schema
        properties = schema.get("properties", {})
        members = {name: _collect_enum_members(properties.get(name, schema), schema) for name in tool.action.fields}
        paths = (path for path, _ in iter_leaves(schema))
        field_names = {str(key) for path in paths for parent, key in pairwise(path) if parent == "properties"}
        metadata = _METADATA[tool.action] = _ToolMetadata(dict(_iter_defaults(tool)), members, field_names)
    return metadata


def _iter_defaults(tool: Tool[..., Any]) -> Iterator[tuple[str, str]]:
    for name, parameter in (tool.parameters or {}).items():
        parts = (*getattr(parameter.annotation, "__metadata__", ()), parameter.default)
        fields = [part for part in parts if isinstance(part, FieldInfo)]
        defaults = [field.default for field in fields if not (field.is_required() or field.default_factory)]
        if parameter.default is not Parameter.empty and not isinstance(parameter.default, FieldInfo):
            defaults.append(parameter.default)
        if defaults:
            yield name, ascii(_DefaultRemover().remove_defaults(defaults[-1], None, name))


def _collect_enum_members(node: Any, root: dict[str, Any]) -> set[str]:
    definitions = root.get("definitions", {}) | root.get("$defs", {})
    members: set[str] = set()
    stack = [node]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            listed = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
            members.update(member for member in listed if isinstance(member, str))
            stack += node.values()
            if isinstance(reference := node.get("$ref"), str):
                stack.append(definitions.pop(reference.rpartition("/")[2], None))  # popped, so that recursion ends
    return members
