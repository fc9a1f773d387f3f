"""Validates JSON against a Python type, explains the errors, and writes the type's JSON Schema and its values."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from inspect import cleandoc
from itertools import groupby
from typing import Any, NamedTuple
lazy import ast
lazy import logging

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import (
    ErrorDetails,
    PydanticSerializationUnexpectedValue,
    SchemaSerializer,
    ValidationError,
    to_jsonable_python,
)
lazy from pydantic.fields import FieldInfo

from duly.actions.schemas.nodes import Schema, SchemaNode, iter_schemas, resolve_schema
from duly.actions.schemas.validation import Coercer, compute_max_attempts
from duly.actions.typed.strict_schema import (
    LABEL_PREFIX,
    BranchLimitError,
    CoreSchema,
    StrictValidator,
    set_branch_limit,
    transform_schema,
)
from duly.actions.validation import (
    MAX_PROBLEMS,
    TOO_MANY_ALTERNATIVES,
    FieldPath,
    Sanitizer,
    ValidationIssue,
    make_enum_issue,
    make_missing_issue,
    make_rejection,
    make_type_issue,
    make_unexpected_issue,
    select_nearest_branch,
    to_decimal,
)
from duly.core.serialization import encode_json, format_json, parse_json_float


class StrictAdapter:
    """Validates JSON into `shape`. If `closed`, the objects in it reject fields that they would otherwise ignore."""

    def __init__(self, shape: Any, closed: bool) -> None:
        adapter = TypeAdapter(shape)
        adapter.rebuild(raise_errors=True)
        self._core_schema: dict[str, Any] = dict(adapter.core_schema)
        self._strict = StrictValidator(self._core_schema, closed)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return _generate_json_schema(self._core_schema)

    @cached_property
    def dumper(self) -> ArgumentDumper:
        return ArgumentDumper(self._core_schema)

    @cached_property
    def _root(self) -> SchemaNode:
        return resolve_schema(self.schema)

    def validate(self, arguments: dict[str, Any], coerce: bool, context: Any) -> tuple[Any, dict[str, Any]]:
        """Return the typed value, and the arguments after coercion. Raises `Rejected`."""
        try:
            return self._validate_once(arguments, context), arguments
        except ValidationError as validation_error:
            error = validation_error
        if coerce:
            coercion = Coercer()
            coerced = coercion.coerce_value(arguments, self._root)
            if coercion.changed:
                return self.validate(coerced, False, context)
        raise make_rejection(_convert_errors(error, self._root))

    def _validate_once(self, arguments: dict[str, Any], context: Any) -> Any:
        strict = self._strict
        validator_input = Sanitizer(typed=True).copy_arguments(arguments) if strict.may_mutate_input else arguments
        if strict.limits_branches:
            set_branch_limit(compute_max_attempts(arguments))
        try:
            # A tool's fields are accepted by name as well as by alias, since a Decision's arguments are keyed by name.
            return strict.validator.validate_python(validator_input, context=context, by_name=strict.closed or None)
        except ValidationError:
            raise
        except BranchLimitError:
            raise make_rejection([TOO_MANY_ALTERNATIVES]) from None
        except Exception as error:
            # A model's value can make any validator raise. The exception's text may hold secrets, so it is only logged.
            logging.getLogger("duly").exception("A validator raised %s in place of ValueError.", type(error).__name__)
            remark = "could not be checked, because a validator failed on it; see that each value has its declared type"
            raise make_rejection([ValidationIssue("invalid", (), remark)]) from error


# Validation errors

_TYPE_ERRORS = frozendict(
    {
        **dict.fromkeys(("string_type", "bytes_type", "uuid_type", "url_type", "path_type"), "string"),
        **dict.fromkeys(
            ("list_type", "tuple_type", "set_type", "frozen_set_type", "deque_type", "sequence_str"), "array"
        ),
        **dict.fromkeys(
            ("dict_type", "mapping_type", "model_type", "model_attributes_type", "dataclass_type"), "object"
        ),
        "int_type": "integer",
        "float_type": "number",
        "bool_type": "boolean",
        "none_required": "null",
    }
)
# pydantic's messages for these errors quote the value, which may be sensitive.
_REPLACED_MESSAGES = {"uuid_parsing": "must be a UUID", "zoneinfo_str": "must be the name of a time zone"}
_OPTION_PATTERN = re.compile(r"""<[^<>:]+: ([^<>]+)>|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[\d.]+|True|False|None)""")


class _LocatedError(NamedTuple):
    location: FieldPath  # the part of its location that has not been consumed
    details: ErrorDetails


def _convert_errors(error: ValidationError, root: SchemaNode) -> list[ValidationIssue]:
    """Convert pydantic's errors, which are in field order, with the errors of each union adjacent."""
    errors = error.errors(include_url=False, include_input=False)[: 20 * MAX_PROBLEMS]
    try:
        return list(_iter_issues([_LocatedError(details["loc"], details) for details in errors], (), root))
    except RecursionError:
        return [TOO_MANY_ALTERNATIVES]


def _iter_issues(errors: list[_LocatedError], path: FieldPath, root: SchemaNode) -> Iterator[ValidationIssue]:
    branches: list[tuple[str, list[ValidationIssue]]] = []
    for steps, group in groupby(errors, key=lambda error: error.location[:1]):
        inner = [_LocatedError(error.location[1:], error.details) for error in group]
        match steps:
            case ():
                yield from (_make_issue(error.details, path, root) for error in inner)
            case ("[key]",):
                yield ValidationIssue(
                    "unexpected", path, f"is not an allowed key: it {next(_iter_issues(inner, path, root)).description}"
                )
            case (str(label),) if label.startswith(f"{LABEL_PREFIX}tag:"):
                yield from _iter_tagged_union_issues(inner, label.removeprefix(f"{LABEL_PREFIX}tag:"), path, root)
            case (str(label),) if label.startswith(LABEL_PREFIX):
                number, _, name = label.removeprefix(LABEL_PREFIX).partition(":")
                branches.append((f"`{name}`" if name else f"number {number}", list(_iter_issues(inner, path, root))))
            case _:
                yield from _iter_issues(inner, (*path, *steps), root)
    if branches:
        yield from select_nearest_branch(path, branches)


def _iter_tagged_union_issues(
    errors: list[_LocatedError], field: str, path: FieldPath, root: SchemaNode
) -> Iterator[ValidationIssue]:
    details = errors[0].details
    tag_path = (*path, field) if field else path
    if errors[0].location:
        yield from _iter_issues([_LocatedError(error.location[1:], error.details) for error in errors], path, root)
    elif details["type"] == "union_tag_invalid":
        yield ValidationIssue("unsupported", tag_path, expected=_parse_options(details["ctx"]["expected_tags"]))
    elif details["type"] == "union_tag_not_found":
        yield (
            make_missing_issue(tag_path)
            if field
            else ValidationIssue("invalid", path, "fits none of the allowed forms")
        )
    else:
        yield _make_issue(details, path, root)


def _make_issue(details: ErrorDetails, path: FieldPath, root: SchemaNode) -> ValidationIssue:
    error_type, message = details["type"], details["msg"]
    if error_type in _TYPE_ERRORS:
        return make_type_issue(path, [_TYPE_ERRORS[error_type]])
    if error_type in ("missing", "missing_argument"):
        return (
            ValidationIssue("invalid", path, "is required")
            if path and isinstance(path[-1], int)
            else make_missing_issue(path)
        )
    if error_type in ("extra_forbidden", "unexpected_keyword_argument"):
        for step in path[:-1]:
            root = root.get_child(step)
        return make_unexpected_issue(path, [name for name in root.field_names if name != path[-1]])
    if error_type in ("literal_error", "enum"):
        return ValidationIssue("unsupported", path, expected=_parse_options(details["ctx"]["expected"]))
    if error_type == "wrong_tag":
        return make_enum_issue((*path, details["ctx"]["field"]), details["ctx"]["options"])
    if error_type == "expected_form":
        return ValidationIssue("invalid", path, expected=(message,))
    return ValidationIssue("invalid", path, _REPLACED_MESSAGES.get(error_type) or _rephrase_message(message))


def _rephrase_message(message: str) -> str:
    if prefix := re.match(
        r"(?:Input|Decimal input|String|List|Tuple|Set|Dictionary|Data|URL) (?:should|must) ", message
    ):
        return f"must {message[prefix.end() :]}".replace(" after validation", "")
    return f"is not valid: {message.removeprefix('Value error, ').removeprefix('Assertion failed, ')}"


def _parse_options(expected: str) -> tuple[str, ...]:
    """pydantic lists options as Python writes them, and a model must write JSON."""
    options = [member or literal for member, literal in _OPTION_PATTERN.findall(expected)] or [expected]
    return tuple(map(_repr_to_json, options))


def _repr_to_json(text: str) -> str:
    try:
        return format_json(ast.literal_eval(text))
    except ValueError, SyntaxError:
        return text


# JSON Schema

# pydantic leaves a bound under its core schema name when it follows a validator in `Annotated`.
_BOUND_KEYWORDS = frozendict(
    {
        "gt": "exclusiveMinimum",
        "ge": "minimum",
        "lt": "exclusiveMaximum",
        "le": "maximum",
        "multiple_of": "multipleOf",
    }
)
# As text, since a validator that divides floats would find that 19.99 is not a `multipleOf` 0.01.
_DIGIT_NOTES = {"decimal_places": "At most {} decimal places.", "max_digits": "At most {} digits."}
# Text that is appended to the description at the end, since pydantic overwrites a description with the field's.
_NOTE_KEYWORD = "x-duly-note"
_NOTES = {_NOTE_KEYWORD: "{}", **_DIGIT_NOTES}


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def generate(self, schema: Any, mode: Any = "validation") -> Schema:
        self._definition_nodes = {node["ref"]: node for node in schema.get("definitions", ())}
        return super().generate(schema, mode)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it repeats the name, at a cost in tokens

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": "number"} | {
            key: _to_canonical_json(schema[key]) for key in (*_BOUND_KEYWORDS, *_DIGIT_NOTES) if key in schema
        }

    def encode_default(self, dft: Any) -> Any:
        return _to_canonical_json(dft) if isinstance(dft, Decimal) else super().encode_default(dft)

    def enum_schema(self, schema: Any) -> Schema:
        return _add_note(super().enum_schema(schema), _describe_members(schema["members"]))

    def literal_schema(self, schema: Any) -> Schema:
        return _add_note(super().literal_schema(schema), _describe_members(schema["expected"]))

    def dict_schema(self, schema: Any) -> Schema:
        described = super().dict_schema(schema)
        keys = schema.get("keys_schema", {})
        keys = self._definition_nodes.get(keys.get("schema_ref"), keys)
        if not (options := keys.get("members") or keys.get("expected")):
            return described
        # In words too, since few providers accept `propertyNames`.
        names = list(_to_canonical_json(dict.fromkeys(options)))
        note = f"The allowed keys are {', '.join(map(format_json, names))}. {_describe_members(options)}"
        return _add_note({**described, "propertyNames": {"enum": names}}, note)

    frozendict_schema = ordered_dict_schema = dict_schema

    def named_tuple_schema(self, schema: Any) -> Schema:
        return _add_note(super().named_tuple_schema(schema), _describe_tuple(schema["cls"]))

    def model_schema(self, schema: Any) -> Schema:
        return _forbid_extra_properties(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> Schema:
        return _forbid_extra_properties(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _forbid_extra_properties(super().typed_dict_schema(schema))


def _add_note(schema: Schema, note: str) -> Schema:
    return {**schema, _NOTE_KEYWORD: note.strip()} if note else schema


def _describe_members(options: Iterable[Any]) -> str:
    """Return the names of the enum members among `options`, except those whose value repeats the name."""
    members = [option for option in options if isinstance(option, Enum)]
    named = [member for member in members if _normalize_name(member.name) != _normalize_name(str(member.value))]
    return (
        f"{', '.join(f'{format_json(_to_canonical_json(member))} = {member.name}' for member in named)}."
        if named
        else ""
    )


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _describe_tuple(cls: Any) -> str:
    is_generated = (cls.__doc__ or "").startswith(f"{cls.__name__}(")
    return f"{'' if is_generated else cleandoc(cls.__doc__ or '')} The items are, in order: {', '.join(cls._fields)}."


def _forbid_extra_properties(described: Schema) -> Schema:
    """Unless a type keeps extra fields, it rejects or ignores them, and a model should not write any."""
    return {"additionalProperties": False, **described} if "properties" in described else described


def _generate_json_schema(node: CoreSchema) -> Schema:
    schema = _SchemaGenerator().generate(node)
    for subschema in iter_schemas(schema):
        for keyword in _BOUND_KEYWORDS.keys() & subschema.keys():
            bound = subschema.pop(keyword)
            subschema[_BOUND_KEYWORDS[keyword]] = (
                _to_canonical_json(to_decimal(bound)) if subschema.get("type") == "number" else bound
            )
        if notes := [note.format(subschema.pop(key)) for key, note in _NOTES.items() if key in subschema]:
            subschema["description"] = " ".join([subschema.get("description", ""), *notes]).strip()
    if "$ref" in schema:  # a recursive type is given as a reference, and providers require the object itself
        return {**schema["$defs"][schema.pop("$ref").rpartition("/")[2]], **schema}
    return schema


# Serialization

# Such a node parses a custom notation, which only its own serializer can write.
_CUSTOM_NODE_TYPES = ("function-", "is-instance", "lax-or-strict", "json-or-python", "chain")


class ArgumentDumper:
    """Writes validated values as JSON that validates to the same values.

    pydantic's own dump is for display: it omits excluded fields, masks secrets and runs serializers that round. The
    ledger must hold what the tool receives, and equal values must give the same JSON.
    """

    def __init__(self, schema: CoreSchema) -> None:
        self.has_model_defaults = False
        self._serializer = SchemaSerializer(transform_schema(schema, self._rewrite_node), _use_prebuilt=False)

    def dump(self, value: Any) -> Any:
        return _to_canonical_json(self._serializer.to_python(value, by_alias=True, round_trip=True, warnings=False))

    def copy_unset_fields(self, source: Any, target: Any) -> None:
        """Mark as unset, at any depth of `target`, each model field that is unset at the same position in `source`."""
        if type(source) is not type(target):
            return
        if isinstance(target, BaseModel):
            target.model_fields_set.intersection_update(source.model_fields_set)
            source, target = dict(vars(source)), dict(vars(target))
        elif is_dataclass(target):
            source, target = ([getattr(item, field.name) for field in fields(item)] for item in (source, target))
        if isinstance(target, Mapping):
            for key in source.keys() & target.keys():
                self.copy_unset_fields(source[key], target[key])
        elif isinstance(target, list | tuple | deque) and len(source) == len(target):
            for source_item, target_item in zip(source, target, strict=True):
                self.copy_unset_fields(source_item, target_item)

    def _rewrite_node(self, node: CoreSchema) -> CoreSchema:
        node = _make_lossless(node)
        if node.get("type") == "model" and not node.get("root_model"):
            model_fields = node["cls"].model_fields.items()
            if optional := {name: field for name, field in model_fields if not field.is_required()}:
                self.has_model_defaults = True
                node["serialization"] = {"type": "function-wrap", "function": partial(_dump_set_fields, optional)}
        return node


def _dump_set_fields(optional_fields: Mapping[str, FieldInfo], model: Any, serialize: Callable[[Any], Any]) -> Any:
    """Dump a model without its unset fields, except those for which a factory made a value such as an id."""
    dumped = serialize(model)
    if isinstance(model, BaseModel):
        for name, field in optional_fields.items():
            key = field.validation_alias if isinstance(field.validation_alias, str) else name
            is_reproducible = field.default_factory in (None, list, dict, set, tuple, frozenset)
            if name not in model.model_fields_set and is_reproducible:
                dumped.pop(key, None)
    return dumped


def _make_lossless(node: CoreSchema) -> CoreSchema:
    """Remove the serialization settings of `node` that would omit or change a value."""
    node_type = node.get("type", "")
    for key in ("serialization_exclude", "serialization_exclude_if", "serialization_alias", "computed_fields"):
        node.pop(key, None)
    # A TypedDict's keys stay its names: the parameters themselves are one, and the runtime knows them by name.
    if node_type != "typed-dict-field" and isinstance(node.get("validation_alias"), str):
        node["serialization_alias"] = node["validation_alias"]
    if (serializer := node.pop("serialization", None)) and node_type.startswith(_CUSTOM_NODE_TYPES):
        node["serialization"] = {**serializer, "when_used": "unless-none"}
    if node_type in ("set", "frozenset"):
        items = {"type": "list", "items_schema": node.get("items_schema", {"type": "any"})}
        node["serialization"] = {"type": "function-wrap", "function": _dump_set, "schema": items}
    return {**node, "type": "list"} if node_type == "generator" else node


def _dump_set(value: Any, serialize: Callable[[Any], Any]) -> list[Any]:
    if not isinstance(value, set | frozenset):
        raise PydanticSerializationUnexpectedValue("not a set")  # so that a union tries its next branch
    return sorted(_to_canonical_json(serialize(list(value))), key=encode_json)


def _to_canonical_json(value: Any) -> Any:
    """Convert Python values to JSON values. A decimal is a number in its shortest form: 199.00 is 199."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    match value:
        case Decimal():
            return int(value) if value == value.to_integral_value() else parse_json_float(f"{value:f}".rstrip("0"))
        case Enum():
            return _to_canonical_json(value.value)
        case Mapping():
            return {_format_key(_to_canonical_json(key)): _to_canonical_json(item) for key, item in value.items()}
        case list() | tuple() | deque():
            return [_to_canonical_json(item) for item in value]
        case set() | frozenset():
            return sorted(map(_to_canonical_json, value), key=encode_json)
        case _:
            return to_jsonable_python(value)


def _format_key(key: Any) -> str:
    return key if isinstance(key, str) else format_json(key)
