"""Checks JSON against an SDK's TypedDicts. Pydantic would accept unknown fields and check an Iterable lazily."""

import collections.abc
import types
import typing
from functools import cache
from typing import NotRequired, Required, get_type_hints


@cache
def get_fields(expected_type):
    hints = get_type_hints(expected_type, include_extras=True)
    qualifiers = {name: typing.get_origin(hint) for name, hint in hints.items()}
    optional = {name for name, qualifier in qualifiers.items() if qualifier is NotRequired}
    return hints, (
        {name for name, qualifier in qualifiers.items() if qualifier is Required} | expected_type.__required_keys__
    ) - optional


def find_type_errors(value, expected_type, path="body"):
    origin, type_arguments = typing.get_origin(expected_type), typing.get_args(expected_type)
    mismatch = [f"{path}: {value!r:.80} is not {expected_type!r:.120}"]
    if hasattr(expected_type, "__value__"):
        return find_type_errors(value, expected_type.__value__, path)
    if origin in (Required, NotRequired, typing.Annotated):
        return find_type_errors(value, type_arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        return min((find_type_errors(value, choice, path) for choice in type_arguments), key=len)
    if origin is typing.Literal:
        return [] if value in type_arguments else mismatch
    if hasattr(expected_type, "__required_keys__"):  # a TypedDict, from `typing` or from its backport
        return find_object_errors(value, expected_type, path) if isinstance(value, dict) else mismatch
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in str(origin):
        if not isinstance(value, list):
            return mismatch
        return [
            type_error
            for index, item in enumerate(value)
            for type_error in find_type_errors(item, type_arguments[0], f"{path}[{index}]")
        ]
    runtime_type = {typing.Any: object, float: int | float}.get(expected_type, origin or expected_type)
    return [] if isinstance(value, runtime_type) else mismatch


def find_object_errors(value, expected_type, path):
    hints, required = get_fields(expected_type)
    errors = [f"{path}.{name} is missing" for name in required - value.keys()]
    for name, item in value.items():
        errors += (
            find_type_errors(item, hints[name], f"{path}.{name}") if name in hints else [f"{path}.{name} is unknown"]
        )
    return errors
