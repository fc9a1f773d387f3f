"""The actions that a model may call: described by a JSON Schema, or by a function's typed parameters."""

import inspect
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, TypedDict, get_args, get_origin

lazy from pydantic import PydanticUndefinedAnnotation, PydanticUserError
lazy from pydantic.fields import Field, FieldInfo

from duly.actions.typed.plain_schema import NotPlainError, build_field_schema
from duly.actions.validation import (
    MAX_DEPTH,
    NonJsonValueError,
    Sanitizer,
    ValidationIssue,
    is_json_member,
    make_rejection,
    make_unexpected_issue,
)
from duly.core import Rejected
from duly.core.serialization import encode_json, format_json
lazy from duly.actions.schemas.nodes import SchemaNode, compile_schema, iter_schemas, resolve_schema
lazy from duly.actions.schemas.validation import Coercer, collect_issues
lazy from duly.actions.typed.adapter import StrictAdapter

MAX_NAME_LENGTH = 64
MAX_REFERENCE_DEPTH = 4


@lru_cache(maxsize=4096)
def make_sent_name(name: str) -> str:
    """Return a name that every provider accepts: 1 to 64 of A-Z, a-z, 0-9, `_` and `-`, no digit or `-` first."""
    sent = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", sent):
        sent = f"_{sent}"
    if len(sent) <= MAX_NAME_LENGTH and name.isascii():
        return sent
    # Shortening, or replacing a whole script with underscores, would make different names collide.
    return f"{sent[: MAX_NAME_LENGTH - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def describe_with_name(name: str, description: str) -> str:
    """Return `description`, preceded by `name` if it is not ASCII, since the sent name is then only a checksum."""
    return description if not isinstance(name, str) or name.isascii() else f"{name}: {description}".removesuffix(": ")


class Action(ABC):
    """Something that a model may call: a name, a description and the schema of its arguments."""

    def __init__(self, name: str, description: str) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"An action's name must be a string that is not empty, not {name!r:.80}.")
        self.name = name
        self.sent_name = make_sent_name(name)
        self.description = description
        self.writes = False  # set by the write tool that has this action
        self.translations: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments. It is shared: copy it before changing it."""

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The names of the arguments as the schema gives them, in order."""
        return resolve_schema(self.schema).field_names

    @cached_property
    def strict_erases_unset(self) -> bool:
        """Whether this is a write that must be sent to providers without `strict`.

        Strict mode makes every property required, so a model writes null for one that it would omit. If null is
        itself a valid value of that property, a patch would then clear a field that it was meant to leave unchanged.
        """
        return self.writes and _has_optional_nullable_property(self.schema, self._get_null_default_fields())

    def _get_null_default_fields(self) -> Collection[str]:
        """Return the top-level fields for which the tool receives None whether they are null or omitted."""
        return ()

    def validate(self, arguments: Any, *, coerce: bool = True, context: Any = None) -> dict[str, Any]:
        """Return validated arguments that share no object with the input. Raises `Rejected` with every problem."""
        return self.validate_parsed(Sanitizer().copy_arguments(arguments), coerce=coerce, context=context)

    @abstractmethod
    def validate_parsed(self, arguments: dict[str, Any], *, coerce: bool = True, context: Any = None) -> dict[str, Any]:
        """As `validate`, for arguments from duly's parser, which are plain JSON and need not be checked or copied."""

    def dump_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return validated arguments as JSON values, which `validate` reads back to equal values."""
        return Sanitizer().copy_arguments(arguments)

    def restore_unset(self, arguments: dict[str, Any], proposed: dict[str, Any]) -> None:  # noqa: B027
        """In `arguments`, validated from a `dump`, mark as unset the model fields that the call `proposed` omitted.

        A dump has to hold what a `default_factory` returned, and validating it again marks that field as set.
        """


def _has_optional_nullable_property(schema: dict[str, Any], exempt_fields: Collection[str]) -> bool:
    """Whether any object in `schema` has an optional property that accepts null, except top-level `exempt_fields`."""
    return any(
        _may_accept_null(field, schema)
        for node in iter_schemas(schema)
        for name, field in node.get("properties", {}).items()
        if name not in node.get("required", ()) and not (node is schema and name in exempt_fields)
    )


def _may_accept_null(field: Any, root: dict[str, Any], depth: int = 0) -> bool:
    """Whether the schema `field` accepts null. A schema that is too indirect to decide is assumed to accept it."""
    if not isinstance(field, dict):
        return bool(field)
    if field.get("default", ...) is None or field.get("nullable") is True or depth > MAX_REFERENCE_DEPTH:
        return True
    if "type" in field:
        return "null" in field["type"]
    if "enum" in field or "const" in field:
        return None in field.get("enum", [field.get("const")])
    if branches := field.get("anyOf") or field.get("oneOf") or field.get("allOf"):
        return any(_may_accept_null(branch, root, depth + 1) for branch in branches)
    section, _, name = field.get("$ref", "").removeprefix("#/").partition("/")
    return section not in ("$defs", "definitions") or _may_accept_null(
        root.get(section, {}).get(name, True), root, depth + 1
    )


class SchemaAction(Action):
    """An action whose arguments are JSON, validated by the schema `parameters`. An invalid one raises `ValueError`."""

    def __init__(
        self, name: str, description: str, parameters: dict[str, Any], *, only_declared_fields: bool = False
    ) -> None:
        super().__init__(name, description)
        self._only_declared_fields = only_declared_fields  # reject other fields, even if the schema allows them
        if not isinstance(parameters, dict):
            raise ValueError(f"{name}: `parameters` must be a JSON Schema object, not {type(parameters).__name__}.")
        try:
            self._schema, self._validator = compile_schema(Sanitizer().copy_value(parameters, MAX_DEPTH))
        except NonJsonValueError as error:
            location = "/".join(map(str, error.path[:10]))
            raise ValueError(f"{name}: the schema is not JSON: the value at {location} {error.reason}.") from None
        except ValueError as error:
            raise ValueError(f"{name}: the schema is not valid JSON Schema: {error}") from None
        root_type = self._schema.get("type", "object")
        if "object" not in root_type:
            raise ValueError(f'{name}: arguments are an object, but the schema has "type": {format_json(root_type)}.')
        self._has_integers = b'"integer"' in encode_json(self._schema)

    @property
    def schema(self) -> dict[str, Any]:
        return self._schema

    @cached_property
    def _root(self) -> SchemaNode:
        return resolve_schema(self._schema)

    def validate_parsed(self, arguments: dict[str, Any], *, coerce: bool = True, context: Any = None) -> dict[str, Any]:
        if self._only_declared_fields and (undeclared := [name for name in arguments if name not in self.fields]):
            raise make_rejection(make_unexpected_issue((name,), self.fields) for name in undeclared)
        valid = self._validator.is_valid(arguments)
        # 3.0 is a valid integer to JSON Schema, but not to the `range` that a tool passes it to.
        if valid and not (coerce and self._has_integers and _may_hold_whole_floats(arguments)):
            return arguments
        coerced: dict[str, Any] = Coercer().coerce_value(arguments, self._root) if coerce else arguments
        if self._validator.is_valid(coerced):
            return coerced
        if valid:
            return arguments
        raise make_rejection(collect_issues(self._validator, coerced, self._root))


def _may_hold_whole_floats(arguments: dict[str, Any]) -> bool:
    text = encode_json(arguments)
    return b".0," in text or b".0}" in text or b".0]" in text


@dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter of a function. `default` may be a pydantic `Field(...)`."""

    annotation: Any
    default: Any = inspect.Parameter.empty
    description: str = ""


class TypedAction(Action):
    """An action whose validated arguments are typed values by parameter name, with the defaults filled in."""

    def __init__(self, name: str, description: str, parameters: Mapping[str, Parameter]) -> None:
        super().__init__(name, description)
        self._defaults = {key: p.default for key, p in parameters.items() if p.default is not inspect.Parameter.empty}
        self._parameters = parameters
        try:
            self._schema = _build_plain_schema(parameters)
            self.fields = tuple(parameters)
        except NotPlainError:  # only such a declaration can be wrong, so its validator is built at once
            self._schema = {key: value for key, value in self._adapter.schema.items() if key != "title"}

    @cached_property
    def _adapter(self) -> StrictAdapter:
        try:
            return StrictAdapter(make_typed_dict(self.name, self._parameters), closed=True)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            cause = error.message.partition(" Set `arbitrary_types_allowed")[0]
            raise TypeError(
                f"{self.name}: a model cannot write one of its parameters. {cause} Use a type that pydantic can read "
                "from JSON, and pass objects of your own to the tool through `ctx.deps`."
            ) from error

    @property
    def schema(self) -> dict[str, Any]:
        return self._schema

    def validate(self, arguments: Any, *, coerce: bool = True, context: Any = None) -> dict[str, Any]:
        sanitizer = Sanitizer(typed=True)
        valid = self.validate_parsed(sanitizer.copy_arguments(arguments), coerce=coerce, context=context)
        if sanitizer.has_python_objects:  # `Any` accepts every object, but the ledger must be able to store it
            for name in valid:
                try:
                    self.dump_arguments({name: valid[name]})
                except ValueError, TypeError, ArithmeticError, RecursionError:
                    raise make_rejection([ValidationIssue("invalid", (name,), "is not a JSON value")]) from None
        return valid

    def validate_parsed(self, arguments: dict[str, Any], *, coerce: bool = True, context: Any = None) -> dict[str, Any]:
        try:
            valid: dict[str, Any] = self._adapter.validate(arguments, coerce, context)[0]
        except Rejected as rejected:
            # A default need not fit its own annotation, and a decision that holds it must still validate again.
            invalid_paths = {problem.path for problem in rejected.errors}
            remaining = {
                name: item
                for name, item in arguments.items()
                if not (name in invalid_paths and self._is_default(name, item))
            }
            if len(remaining) == len(arguments):
                raise
            valid = self._adapter.validate(remaining, coerce, context)[0]
        return valid

    def _get_null_default_fields(self) -> list[str]:
        return [name for name, field in self.schema["properties"].items() if field.get("default", ...) is None]

    def _is_default(self, name: str, value: Any) -> bool:
        return name in self._defaults and is_json_member(value, [self._defaults[name]])

    def dump_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        dumped: dict[str, Any] = self._adapter.dumper.dump(arguments)
        return dumped

    def restore_unset(self, arguments: dict[str, Any], proposed: dict[str, Any]) -> None:
        if self._adapter.dumper.has_model_defaults:
            with suppress(Rejected):
                self._adapter.dumper.copy_unset_fields(self.validate(proposed), arguments)


def _build_plain_schema(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    properties = {key: build_field_schema(p.annotation, p.default, p.description) for key, p in parameters.items()}
    required = [key for key, field in properties.items() if "default" not in field]
    schema = {"additionalProperties": False, "properties": properties, "required": required, "type": "object"}
    if not required:
        del schema["required"]
    return schema


def make_typed_dict(name: str, parameters: Mapping[str, Parameter]) -> Any:
    """Return `parameters` as a closed TypedDict, which, unlike a model, has no attributes for them to collide with."""
    return TypedDict(name, {key: _build_field_annotation(p) for key, p in parameters.items()}, closed=True)  # type: ignore[operator]


def _build_field_annotation(parameter: Parameter) -> Any:
    annotation = Any if parameter.annotation is inspect.Parameter.empty else parameter.annotation
    annotation, *extras = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    # Later fields win, so a description in the annotation overrides the docstring's.
    if description := parameter.description or next((extra for extra in extras if isinstance(extra, str)), ""):
        extras.insert(0, Field(description=description))
    if isinstance(parameter.default, FieldInfo):
        extras.append(parameter.default)
    elif parameter.default is not inspect.Parameter.empty:
        extras.append(Field(default=parameter.default))
    return Annotated[annotation, *extras] if extras else annotation
