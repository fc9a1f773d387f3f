"""Rewrites a pydantic core schema so that it builds Python values from JSON and converts nothing else.

Neither of pydantic's modes does that. Lax mode reads true as 1 and 5 as a date. Strict mode rejects a dict for a model,
and even on JSON text accepts true for `Literal[1]` and rounds a long decimal.
"""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from itertools import count
from typing import Any

from pydantic_core import PydanticCustomError, PydanticKnownError, SchemaValidator

from duly.actions.schemas.validation import NUMBER, iter_conversions
from duly.actions.validation import NonJsonValueError, check_number, is_json_member

type CoreSchema = dict[str, Any]

# The label that a union adds to an error's location starts with this, which distinguishes it from a field name.
LABEL_PREFIX = "\0duly:"

_SCALAR_TYPES = ("bool", "int", "float", "str")
_OBJECT_TYPES = ("model-fields", "dataclass-args", "typed-dict")
_TEMPORAL_FORMATS = frozendict(
    {
        "date": (date, r"\d{4}-\d\d-\d\d$", "a date such as 2030-01-31"),
        "datetime": (datetime, r"\d{4}-\d\d-\d\d[Tt ]", "a date and time such as 2030-01-31T09:30:00Z"),
        "time": (time, r"\d\d:", "a time such as 09:30:00"),
        "timedelta": (timedelta, r"[-+]?P", "an ISO 8601 duration such as PT1H30M"),
    }
)
_CHILD_KEYS = frozenset(
    {
        "arguments_schema",
        "choices",
        "definitions",
        "extras_keys_schema",
        "extras_schema",
        "fields",
        "items_schema",
        "json_schema",
        "keys_schema",
        "lax_schema",
        "python_schema",
        "schema",
        "steps",
        "strict_schema",
        "values_schema",
        "var_args_schema",
        "var_kwargs_schema",
    }
)

_branch_attempts: ContextVar[tuple[count[int], int]] = ContextVar("branch_attempts")


class StrictValidator:
    """The validator for a core schema. If `closed`, an object rejects extra fields unless it configures `extra`."""

    def __init__(self, schema: CoreSchema, closed: bool) -> None:
        self.closed = closed
        self.may_mutate_input = False  # a user's validator receives the raw input, and might mutate it
        guarded_schema = _limit_recursive_unions(schema)
        self.limits_branches = guarded_schema is not None
        # Otherwise pydantic would use each model's own validator, and ignore the changes.
        self.validator = SchemaValidator(
            transform_schema(guarded_schema or schema, self._restrict_node), _use_prebuilt=False
        )

    def _restrict_node(self, node: CoreSchema) -> CoreSchema:
        node_type = node.get("type", "")
        node["strict"] = node_type in _SCALAR_TYPES
        if node_type in ("function-before", "function-wrap", "function-plain") or node.get("custom_init"):
            self.may_mutate_input = True
        if self.closed:
            _check_aliases(_get_fields(node))
        if self.closed and (fields := _find_open_fields(node)):
            fields["extra_behavior"] = "forbid"
        return _TRANSFORMS[node_type](node) if node_type in _TRANSFORMS else node


def transform_schema(node: CoreSchema, transform: Callable[[CoreSchema], CoreSchema]) -> CoreSchema:
    """Return a copy of `node` with `transform` applied to each node, children first. It may mutate its argument."""
    copy = {
        key: _transform_child(key, value, transform) if key in _CHILD_KEYS else value for key, value in node.items()
    }
    name = copy.pop("ref", None)
    changed = transform(copy)
    return {**changed, "ref": name} if name else changed


def _add_guard(guard: Callable[[Any], Any], node: CoreSchema) -> CoreSchema:
    """Return a node that passes its input through `guard` before `node` validates it."""
    return {"type": "function-before", "function": {"type": "no-info", "function": guard}, "schema": node}


def _get_fields(node: CoreSchema) -> dict[str, CoreSchema]:
    """Return the fields of `node` by name; an empty dict if it has none."""
    fields = node.get("fields", {})
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields if isinstance(field, dict)}


def get_json_key(name: str, field: CoreSchema) -> str:
    """Return the JSON key of a field: its validation alias, or else `name`."""
    alias = field.get("validation_alias")
    return alias if isinstance(alias, str) else name


def _transform_child(key: str, value: Any, transform: Callable[[CoreSchema], CoreSchema]) -> Any:
    if isinstance(value, list):
        # A union's choice may be a pair of a node and its label, and a dataclass lists its fields' names.
        items = (item[0] if isinstance(item, tuple) else item for item in value)
        return [item if isinstance(item, str) else transform_schema(item, transform) for item in items]
    if key in ("fields", "choices"):
        return {name: transform_schema(item, transform) for name, item in value.items()}
    return transform_schema(value, transform)


def _find_open_fields(node: CoreSchema) -> CoreSchema | None:
    """Return the fields node of a model, dataclass or TypedDict that ignores extra fields only by default."""
    fields = node["schema"] if node.get("type") in ("model", "dataclass") else node
    if node.get("type") not in ("model", "dataclass", "typed-dict") or fields["type"] not in _OBJECT_TYPES:
        return None
    configured = fields.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
    return None if configured or node.get("custom_init") else fields


def _check_aliases(fields: dict[str, CoreSchema]) -> None:
    for name, field in fields.items():
        if (alias := get_json_key(name, field)) != name and alias in fields:
            raise ValueError(f"The alias of `{name}` is the name of the field `{alias}` too. Rename one.")


def _make_form_error(phrase: str) -> PydanticCustomError:
    return PydanticCustomError("expected_form", "{phrase}", {"phrase": phrase})


def _require_finite(node: CoreSchema) -> CoreSchema:
    return {**node, "allow_inf_nan": False}


def _restrict_decimal(node: CoreSchema) -> CoreSchema:
    def check_input(value: Any) -> Any:
        if type(value) in (int, float, Decimal):
            return value
        # A program passes a decimal as a string, so accepting one is not a coercion.
        if not (isinstance(value, Decimal) or (isinstance(value, str) and NUMBER.fullmatch(value))):
            raise PydanticKnownError("float_type")
        try:
            check_number(Decimal(value))
        except NonJsonValueError as error:
            raise PydanticCustomError("invalid_number", "Input {remark}", {"remark": error.reason}) from None
        return value

    return _add_guard(check_input, _require_finite(node))


def _restrict_temporal(node: CoreSchema) -> CoreSchema:
    cls, pattern, phrase = _TEMPORAL_FORMATS[node["type"]]
    matches_format = re.compile(pattern).match

    def check_input(value: Any) -> Any:
        if isinstance(value, cls) or (isinstance(value, str) and matches_format(value)):
            return value
        raise _make_form_error(phrase)

    return _add_guard(check_input, node)


def _restrict_options(node: CoreSchema) -> CoreSchema:
    options = node.get("expected") or node["members"]
    values = [option.value if isinstance(option, Enum) else option for option in options]
    if all(isinstance(option, str) for option in options) or (
        node["type"] == "enum" and all(isinstance(value, str) for value in values)
    ):
        return node
    is_flag = issubclass(node.get("cls", object), Flag)

    def check_input(value: Any) -> Any:
        if is_flag and type(value) in (int, node["cls"]):
            return value
        for option, json_value in zip(options, values, strict=True):
            if value is option or is_json_member(
                value, [list(json_value) if isinstance(json_value, tuple) else json_value]
            ):
                return option
        raise PydanticKnownError("literal_error", {"expected": " or ".join(map(repr, values))})

    return _add_guard(check_input, node)


def _reject_boolean(node: CoreSchema) -> CoreSchema:
    def check_input(value: Any) -> Any:
        if isinstance(value, bool):
            raise PydanticKnownError("float_type")
        return value

    return _add_guard(check_input, node)


def _restrict_ip_address(node: CoreSchema) -> CoreSchema:
    """pydantic's IP types are plain functions, which would read true or 7 as an address."""
    function = node["function"]["function"]
    if not getattr(function, "__module__", "").startswith("pydantic.") or not function.__qualname__.lower().startswith(
        "ip"
    ):
        return node

    def check_input(value: Any) -> Any:
        if isinstance(value, int | float | list):
            raise PydanticKnownError("string_type")
        return value

    return _add_guard(check_input, node)


def _parse_mapping_keys(node: CoreSchema) -> CoreSchema:
    """A JSON key is always a string, so a key of another type is parsed from it."""
    keys = node.get("keys_schema", {"type": "any"})
    if keys["type"] in ("str", "any"):
        return node

    def parse_key(key: Any) -> Any:
        parsed = next(iter_conversions(key, 0), key)
        # Accept only the canonical text of each value, or two keys could collide.
        return parsed if str(parsed).lower() == key else key

    choices = [(keys, f"{LABEL_PREFIX}key"), (_add_guard(parse_key, keys), f"{LABEL_PREFIX}parsed key")]
    return {**node, "keys_schema": {"type": "union", "mode": "left_to_right", "choices": choices}}


def _label_union(node: CoreSchema) -> CoreSchema:
    labelled = [
        (choice, f"{LABEL_PREFIX}{number}:{_get_type_name(choice)}") for number, choice in enumerate(node["choices"], 1)
    ]
    return {**node, "choices": labelled}


def _get_type_name(node: CoreSchema) -> str:
    if "cls" in node:
        return str(node["cls"].__name__)
    if "schema_ref" in node:
        return str(re.split(r"[:\[]", node["schema_ref"])[0].rpartition(".")[2])
    return _get_type_name(node["schema"]) if "schema" in node else ""


def _label_tagged_union(node: CoreSchema) -> CoreSchema:
    """The tag appears unlabelled in an error's location, so wrap the node in a labelled union of one choice."""
    field = node["discriminator"]
    while isinstance(field, list):
        field = field[-1]
    choice = (node, f"{LABEL_PREFIX}tag:{field if isinstance(field, str) else ''}")
    return {"type": "union", "mode": "left_to_right", "auto_collapse": False, "choices": [choice]}


def _validate_before_init(node: CoreSchema) -> CoreSchema:
    """A model's own `__init__` validates by the model's own rules, so the input passes the strict ones first."""
    if not node.get("custom_init"):
        return node

    def construct_model(value: Any, validate: Callable[[Any], Any]) -> Any:
        validated = validate(value)
        return node["cls"](**value) if isinstance(value, dict) else validated

    inner = {**node, "custom_init": False}
    return {"type": "function-wrap", "function": {"type": "no-info", "function": construct_model}, "schema": inner}


def _allow_null_default(node: CoreSchema) -> CoreSchema:
    """`limit: int = None` is common, and validated arguments must validate again."""
    if node.get("default", ...) is None and node["schema"]["type"] != "nullable":
        return {**node, "schema": {"type": "nullable", "schema": node["schema"]}}
    return node


def _make_eager(node: CoreSchema) -> CoreSchema:
    """An `Iterable` would be checked only as the tool consumes it, which is too late."""
    return {**node, "type": "list"}


_TRANSFORMS: Mapping[str, Callable[[CoreSchema], CoreSchema]] = frozendict(
    {
        "float": _require_finite,
        "decimal": _restrict_decimal,
        **dict.fromkeys(_TEMPORAL_FORMATS, _restrict_temporal),
        "literal": _restrict_options,
        "enum": _restrict_options,
        "fraction": _reject_boolean,
        "complex": _reject_boolean,
        "function-plain": _restrict_ip_address,
        **dict.fromkeys(("dict", "frozendict", "ordered-dict", "counter"), _parse_mapping_keys),
        "union": _label_union,
        "tagged-union": _label_tagged_union,
        "model": _validate_before_init,
        "default": _allow_null_default,
        "generator": _make_eager,
    }
)


class BranchLimitError(Exception):
    """The branches of a recursive union are so similar that trying all of them would take exponential time."""


def set_branch_limit(max_attempts: int) -> None:
    """Set how many branches the next validation in this thread or task may try."""
    _branch_attempts.set((count(), max_attempts))


def _limit_recursive_unions(schema: CoreSchema) -> CoreSchema | None:
    """Return `schema` with a guard on each recursive union branch, or None if it has no such branch.

    pydantic validates every branch to its end, even after its tag has failed to match, so the time would double with
    each level of nesting.
    """
    definitions = {node["ref"]: node for node in schema.get("definitions", ())}
    guarded_unions = []

    def guard_branches(node: CoreSchema) -> CoreSchema:
        choices = node["choices"] if node.get("type") == "union" else []
        tags = {
            index: _get_tags(definitions[choice["schema_ref"]])
            for index, choice in enumerate(choices)
            if "schema_ref" in choice
        }
        if len(tags) > 1:
            guarded_unions.append(node)
            for index, branch_tags in tags.items():
                # A field with the same options in every branch is not a tag, and its error must not hide the others.
                distinguishing = {
                    name: branch_tags[name]
                    for name in branch_tags
                    if any(other.get(name) != branch_tags[name] for other in tags.values())
                }
                choices[index] = _guard_branch(choices[index], distinguishing)
        return node

    changed = [transform_schema(node, guard_branches) for node in definitions.values()]
    return {**schema, "definitions": changed} if guarded_unions else None


def _guard_branch(reference: CoreSchema, tags: dict[str, list[str]]) -> CoreSchema:
    def check_input(value: Any) -> Any:
        if type(value) is dict:
            for name, options in tags.items():
                if name in value and value[name] not in options:
                    raise PydanticCustomError("wrong_tag", "another branch", {"field": name, "options": options})
            counter, max_attempts = _branch_attempts.get()
            if next(counter) > max_attempts:
                raise BranchLimitError
        return value

    return _add_guard(check_input, reference)


def _get_tags(definition: CoreSchema) -> dict[str, list[str]]:
    """Return the allowed values of each string `Literal` field that no validator can change first."""
    while definition["type"] in ("function-after", "model", "dataclass"):
        definition = definition["schema"]
    tags = {}
    for name, field in _get_fields(definition).items():
        node = field["schema"]["schema"] if field["schema"]["type"] == "default" else field["schema"]
        if node["type"] == "literal" and all(isinstance(option, str) for option in node["expected"]):
            tags[get_json_key(name, field)] = node["expected"]
    return tags
