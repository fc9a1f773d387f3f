"""An upstream tool's definition as an action, and the normalization of its arguments.

Arguments are normalized to the form in which the server will read them, so that rules, limits and duplicate detection
treat two spellings of one call alike.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec

from duly.actions import SchemaAction
from duly.actions.schemas.nodes import SchemaNode, resolve_schema
from duly.actions.schemas.validation import NUMBER, count_tag_mismatches, iter_conversions
from duly.actions.validation import MAX_PROBLEMS, FieldPath, ValidationIssue, make_rejection, make_unexpected_issue
from duly.core import Problem, Rejected
from duly.core.errors import suggest_name
from duly.mcp.context import JsonObject

PINNED_FIELDS = ("title", "description", "inputSchema", "outputSchema")
CONDITIONAL_KEYWORDS = ("if", "dependentSchemas", "dependencies")  # they may declare fields that a node does not list


class InvalidDefinitionError(ValueError):
    """A server's definition of a tool violates the protocol, or its input schema is not valid JSON Schema."""


def get_pinned_fields(definition: JsonObject) -> JsonObject:
    """Return the fields that reach a model, and that a person must review again if they change."""
    return {key: definition[key] for key in PINNED_FIELDS if key in definition}


def compute_fingerprint(definition: JsonObject) -> bytes:
    return msgspec.json.encode(get_pinned_fields(definition), order="sorted")


def validate_key_argument(tool_name: str, key_argument: str | None, options: Mapping[str, Any]) -> None:
    if options.get("dedupes") and not key_argument:
        raise ValueError(f"{tool_name}: `dedupes` requires `key_argument`, or the server never receives the key.")


class NormalizedArguments(dict[str, Any]):
    """Arguments with their defaults applied. The server receives `original`, since it may distinguish the two."""

    original: JsonObject


def get_original_arguments(arguments: Any) -> Any:
    return arguments.original if isinstance(arguments, NormalizedArguments) else arguments


class RemoteAction(SchemaAction):
    """The action of an upstream tool.

    Args:
        name: The tool's name for the model and the ledger.
        definition: The server's definition.
        key_argument: The argument that carries the idempotency key. It is removed from the schema.
        forbid_extra: Reject an argument that the schema does not declare. Most servers would ignore it, so a duplicate
            would appear to be a new call, and a call with a misspelt `dry_run` would run.

    Raises:
        InvalidDefinitionError: The input schema is not valid JSON Schema.
        ValueError: The tool has no argument named `key_argument`.
    """

    def __init__(self, name: str, definition: JsonObject, key_argument: str | None, forbid_extra: bool) -> None:
        self.key_argument, self._forbid_extra = key_argument, forbid_extra
        schema = definition["inputSchema"]
        if key_argument is not None:
            schema = _remove_key_argument(name, schema, key_argument)
        try:
            super().__init__(name, definition.get("description", ""), schema)
        except ValueError as error:
            raise InvalidDefinitionError(*error.args) from None

    def validate(self, arguments: Any, *, coerce: bool = True, context: Any = None) -> JsonObject:
        return super().validate(get_original_arguments(arguments), coerce=coerce, context=context)

    def dump_arguments(self, arguments: JsonObject) -> JsonObject:
        return super().dump_arguments(get_original_arguments(arguments))

    def validate_parsed(self, arguments: JsonObject, *, coerce: bool = True, context: Any = None) -> JsonObject:
        # Rejected even by an open schema: a key that the model invented would make a duplicate appear to be new.
        if (key := self.key_argument) and key in arguments:
            raise Rejected("schema", [Problem(f"unexpected_{key}", f"There is no argument `{key}`. Omit it.", key)])
        original = super().validate_parsed(arguments, coerce=coerce, context=context)
        extra_fields: list[ValidationIssue] = []
        normalized = NormalizedArguments(_normalize_value(original, self._schema_node, (), extra_fields))
        normalized.original = original
        if extra_fields and self._forbid_extra:
            raise make_rejection(extra_fields[:MAX_PROBLEMS])
        return normalized

    @cached_property
    def _schema_node(self) -> SchemaNode:
        return resolve_schema(self.schema)


def _remove_key_argument(tool_name: str, schema: JsonObject, key_argument: str) -> JsonObject:
    properties = schema.get("properties") or {}
    if key_argument not in properties:
        hint = suggest_name(key_argument, properties)
        raise ValueError(f"{tool_name}: `key_argument` names `{key_argument}`, which the tool does not have.{hint}")
    schema = schema | {"properties": {name: value for name, value in properties.items() if name != key_argument}}
    if schema.get("required"):
        schema["required"] = [name for name in schema["required"] if name != key_argument]
    return schema


def declares_all_fields(node: SchemaNode, is_root: bool = False) -> bool:
    """Whether `node` lists an object's fields and invites no others. Below the root, an empty list allows any."""
    return not node.document.is_simplified and all(
        (alternative.field_names or (is_root and alternative.get_keyword_values("properties")) or alternative.is_closed)
        and not (alternative.declares_extra_fields or any(map(alternative.get_keyword_values, CONDITIONAL_KEYWORDS)))
        for alternative in node.alternatives
        if "object" in alternative.types
    )


def is_decimal(node: SchemaNode) -> bool:
    """Whether `node` accepts a number or a string, as pydantic's schema for a Decimal does. There, "10" equals 10."""
    return node.unrestricted_types - {"null"} == {"number", "integer", "string"}


def find_default(node: SchemaNode) -> list[Any]:
    """Return the default of `node` in a list, or an empty list. A default that violates the schema is ignored."""
    schemas = node.shared_parts if node.alternatives else ()
    return [schema["default"] for schema in schemas if "default" in schema and node.accepts_value(schema["default"])][
        :1
    ]


def _normalize_value(
    value: Any,
    node: SchemaNode,
    path: FieldPath,
    extra_fields: list[ValidationIssue],
    expanding: tuple[SchemaNode, ...] = (),
) -> Any:
    """Apply defaults to a valid value and parse its decimals. Each undeclared field is appended to `extra_fields`.

    `expanding` holds the nodes whose defaults are being applied, which stops the recursion in a recursive schema.
    """
    if isinstance(value, list):
        return [
            _normalize_value(item, node.get_child(index), (*path, index), extra_fields, expanding)
            for index, item in enumerate(value)
        ]
    if isinstance(value, str) and is_decimal(node) and NUMBER.fullmatch(value):
        return next(iter_conversions(value, 0), value)
    if not isinstance(value, dict):
        return value
    if (undeclared := [name for name in value if name not in node.field_indexes]) and declares_all_fields(
        node, not path
    ):
        required = {name for alternative in node.alternatives for name in alternative.required}
        extra_fields += (
            make_unexpected_issue((*path, name), node.field_names) for name in undeclared if name not in required
        )
    node = _select_branch(value, node)
    fields = {
        name: _normalize_value(item, node.get_child(name), (*path, name), extra_fields, expanding)
        for name, item in value.items()
    }
    for name in node.field_names if len(node.object_nodes) == 1 else ():
        default = find_default(child := node.get_child(name))
        if default == [None] and fields.get(name) is None:
            fields.pop(name, None)  # so that CEL's `has` is the only test that an expression needs
        elif default and name not in fields and child not in expanding:
            fields[name] = _normalize_value(default[0], child, (*path, name), [], (*expanding, child))
    return fields


def _select_branch(value: JsonObject, node: SchemaNode) -> SchemaNode:
    """Return the only branch of a union that `value` can match, or else the union."""
    if len(node.object_nodes) < 2:
        return node
    candidates = [
        branch
        for branch in node.object_nodes
        if all(name in value for name in branch.alternatives[0].required) and not count_tag_mismatches(value, branch)
    ]
    return candidates[0] if len(candidates) == 1 else node
