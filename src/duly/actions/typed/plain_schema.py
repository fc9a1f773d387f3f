"""JSON Schemas for plain annotations: scalars, literals, and lists, dicts and optionals of those.

pydantic takes about a millisecond to describe one function, and most tools are sent to a model without ever being
called. The schemas here equal pydantic's, including the order of their keys, on which prompt caches depend.
"""

from inspect import Parameter
from math import isfinite
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

_SCALAR_TYPE_NAMES = frozendict({str: "string", int: "integer", float: "number", bool: "boolean"})


class NotPlainError(Exception):
    """An annotation or a default needs pydantic's schema generator."""


def build_field_schema(annotation: Any, default: Any, description: str) -> dict[str, Any]:
    """Return the schema of one parameter. Raises `NotPlainError`."""
    if get_origin(annotation) is Annotated:
        annotation, *extras = get_args(annotation)
        if not all(type(extra) is str for extra in extras):
            raise NotPlainError
        description = description or extras[0]
    schema = _build_type_schema(annotation)
    if description:
        schema["description"] = description
    if default is not Parameter.empty:
        if not _is_json_scalar(default):
            raise NotPlainError
        schema["default"] = default
    return dict(sorted(schema.items()))


def _build_type_schema(annotation: Any) -> dict[str, Any]:
    if type(annotation) is type and annotation in _SCALAR_TYPE_NAMES:
        return {"type": _SCALAR_TYPE_NAMES[annotation]}
    if annotation is Any:
        return {}
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is list and len(arguments) <= 1:
        return {"items": _build_type_schema(arguments[0]) if arguments else {}, "type": "array"}
    if origin is dict and (not arguments or arguments[:-1] == (str,)):
        values = _build_type_schema(arguments[1]) if arguments else {}
        return {"additionalProperties": values or True, "type": "object"}
    if origin is Literal and set(map(type, arguments)) in ({str}, {int}) and all(map(_is_json_scalar, arguments)):
        options = {"enum": list(arguments)} if len(arguments) > 1 else {"const": arguments[0]}
        return options | _build_type_schema(type(arguments[0]))
    if origin is Union and len(arguments) == 2 and NoneType in arguments:
        return {"anyOf": [_build_type_schema(arguments[arguments[0] is NoneType]), {"type": "null"}]}
    raise NotPlainError


def _is_json_scalar(value: object) -> bool:
    if type(value) is str:
        return value.isascii() or value.isprintable()  # which excludes lone surrogates
    return isfinite(value) if type(value) is float else type(value) in (int, bool, NoneType)
