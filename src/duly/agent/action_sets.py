"""The set of actions that a model is offered, and the actions through which it returns a typed output."""

import re
from collections.abc import Iterable
from functools import lru_cache
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, TypeVar, Union, get_args, get_origin

from duly.actions import Action, ActionSpace, OutputAction
from duly.core.serialization import decode_json, encode_json

type ActionType = Literal["read", "write", "delegate", "question", "thought", "output", "handoff"]

HANDOFF_ACTION_PREFIX = "transfer_to_"
OUTPUT_DESCRIPTION = "Give the final answer. Call this by itself."
CACHE_SIZE = 512


class ActionSet:
    """The actions of one agent for one set of scopes. It is built once and shared between runs.

    Args:
        entries: Each action, with its type.
        allows_text: Whether plain text is a valid output.
        withheld: Actions that are not offered. A call to one is still parsed, so that the runtime can reject it.
    """

    def __init__(
        self, entries: Iterable[tuple[Action, ActionType]], allows_text: bool = False, withheld: Iterable[Action] = ()
    ) -> None:
        entries, withheld = list(entries), list(withheld)
        self.allows_text = allows_text
        self.types: dict[str, ActionType] = {action.name: action_type for action, action_type in entries}
        self.offered = tuple(action for action, _ in entries if action not in withheld)
        self.known_space = ActionSpace(action for action, _ in entries)
        self.offered_space = ActionSpace(self.offered) if withheld else self.known_space
        self.output_names = [name for name, action_type in self.types.items() if action_type == "output"]


def get_extraction_actions(shape: Any) -> ActionSet:
    """Return the action set whose only action is the output `shape`."""
    return _get_single_action_set(_get_output_action(shape, _get_type_name(shape)))


@lru_cache(maxsize=CACHE_SIZE)
def _get_single_action_set(action: OutputAction) -> ActionSet:
    return ActionSet([(action, "output")])


def get_output_actions(output: Any) -> tuple[list[OutputAction], bool]:
    """Return an action for each member of the union `output` except `str`, and whether `str` is a member."""
    members = _list_union_members(output)
    shapes = [shape for shape in members if shape is not str]
    names = [_get_type_name(shape) for shape in shapes]
    names = [
        _get_parameterized_name(shape) if names.count(name) > 1 else name
        for name, shape in zip(names, shapes, strict=True)
    ]
    if len(set(names)) < len(names) or not members:
        raise ValueError(f"`output` must be one or more types with different names, not {output!r:.200}.")
    actions = [_get_output_action(shape, name) for name, shape in zip(names, shapes, strict=True)]
    return actions, len(shapes) < len(members)


def _get_output_action(shape: Any, name: str) -> OutputAction:
    """Building a validator is slow, so actions are cached. A schema's cache key is its text: a dict is mutable."""
    try:
        schema_json = encode_json(shape) if isinstance(shape, dict) else None
        hash(schema_json or shape)
    except TypeError:  # not cacheable; if it is not a valid shape either, OutputAction raises
        return _create_output_action(shape, name)
    if schema_json:
        return _get_schema_action(schema_json, name)
    # Equality is too coarse a key: `int | float` equals `float | int`, but they validate 1 differently.
    return _get_type_action(shape, name, None if isinstance(shape, type) else repr(shape))


@lru_cache(maxsize=CACHE_SIZE)
def _get_schema_action(schema_json: bytes, name: str) -> OutputAction:
    return _create_output_action(decode_json(schema_json), name)


@lru_cache(maxsize=CACHE_SIZE)
def _get_type_action(shape: Any, name: str, shape_repr: str | None) -> OutputAction:
    return _create_output_action(shape, name)


def _create_output_action(shape: Any, name: str) -> OutputAction:
    return OutputAction(f"final_{name}", shape, OUTPUT_DESCRIPTION)


def _list_union_members(shape: Any) -> list[Any]:
    if isinstance(shape, list | tuple):
        return [member for item in shape for member in _list_union_members(item)]
    resolved = _resolve_alias(shape)
    if get_origin(resolved) is Union:
        members = _list_union_members(get_args(resolved))
        return [member for index, member in enumerate(members) if member not in members[:index]]
    return [str if resolved is str else shape]  # any other alias is kept, because its name is the action's


def _resolve_alias(shape: Any) -> Any:
    """Return the value of a `type` alias, with its type arguments substituted, or any other type unchanged."""
    alias = get_origin(shape) or shape
    if not isinstance(alias, TypeAliasType):
        return shape
    value, arguments = alias.__value__, dict(zip(alias.__type_params__, get_args(shape), strict=False))
    if isinstance(value, TypeVar):
        value = arguments.get(value, value)
    elif arguments and (parameters := getattr(value, "__parameters__", ())):
        value = value[tuple(arguments.get(parameter, parameter) for parameter in parameters)]
    return _resolve_alias(value)


def _get_type_name(shape: Any) -> str:
    if isinstance(shape, dict):
        name = str(shape.get("title", ""))
    elif shape in (None, NoneType):
        name = "None"
    elif get_origin(shape) is Annotated:
        name = _get_type_name(get_args(shape)[0])
    elif get_origin(shape) is Union:
        name = "_or_".join(map(_get_type_name, get_args(shape)))
    else:
        name = getattr(shape, "__name__", "")
    return name if name.isidentifier() else re.sub(r"\W+", "_", name).strip("_") or "output"


def _get_parameterized_name(shape: Any) -> str:
    return "_".join([_get_type_name(shape), *map(_get_parameterized_name, get_args(shape))])
