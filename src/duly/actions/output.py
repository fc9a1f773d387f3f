"""An action whose arguments are a typed answer. It is apart from `types` because the parser imports that module."""

from dataclasses import fields, is_dataclass
from typing import Any

lazy from pydantic import PydanticSchemaGenerationError, PydanticUndefinedAnnotation

from duly.actions.types import Action, Parameter, SchemaAction, describe_with_name, make_typed_dict
from duly.actions.validation import Sanitizer, ValidationIssue, make_rejection
lazy from duly.actions.parsing import parse_arguments
lazy from duly.actions.schemas.nodes import wrap_schema
lazy from duly.actions.typed.adapter import StrictAdapter

WRAPPER_FIELD = "value"
SHAPE_KEYWORDS = frozenset(("type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"))
_SHAPE_HINT = (
    'A shape is a type, such as a pydantic model or list[User], or a JSON Schema, such as {"type": "object", ...}'
)


class OutputAction(Action):
    """An answer of the given `shape`: any type that pydantic knows, or a JSON Schema.

    Arguments are always an object, so any other shape is `wrapped` as the one field `value`. `validate` returns the
    arguments as JSON; `value` and `read` return the answer itself.
    """

    def __init__(self, name: str, shape: Any, description: str = "") -> None:
        super().__init__(name, describe_with_name(name, description))
        if isinstance(shape, dict):
            self._init_from_schema(shape)
            return
        try:
            self._init_from_type(shape)
        except (PydanticSchemaGenerationError, PydanticUndefinedAnnotation) as error:
            raise TypeError(f"{error.message.partition('. Set `arbitrary_types')[0]}. {_SHAPE_HINT}.") from None

    def _init_from_schema(self, schema: dict[str, Any]) -> None:
        if schema and SHAPE_KEYWORDS.isdisjoint(schema):  # it would accept any value
            raise ValueError(f"A dict with the keys {list(schema)!r:.200} describes no value. {_SHAPE_HINT}.")
        self.is_wrapped = schema.get("type", "object" if "properties" in schema else None) != "object"
        try:
            action = SchemaAction(
                self.name, self.description, wrap_schema(schema, WRAPPER_FIELD) if self.is_wrapped else schema
            )
        except ValueError as error:  # its location must be one in the caller's schema, which has no wrapper
            raise ValueError(str(error).replace(f"properties/{WRAPPER_FIELD}/", "", int(self.is_wrapped))) from None

        def validate_json(arguments: dict[str, Any], coerce: bool, context: Any) -> tuple[Any, dict[str, Any]]:
            valid = action.validate_parsed(arguments, coerce=coerce)
            return valid, valid

        self._schema, self._validate = action.schema, validate_json

    def _init_from_type(self, shape: Any) -> None:
        adapter = StrictAdapter(shape, closed=False)
        self.is_wrapped = adapter.schema.get("type") != "object"
        if self.is_wrapped:
            adapter = StrictAdapter(make_typed_dict(self.name, {WRAPPER_FIELD: Parameter(shape)}), closed=False)
        self._schema, self._validate = adapter.schema, adapter.validate

    @property
    def schema(self) -> dict[str, Any]:
        return self._schema

    def validate_parsed(self, arguments: dict[str, Any], *, coerce: bool = True, context: Any = None) -> dict[str, Any]:
        return self._validate(arguments, coerce, context)[1]

    def extract_value(self, arguments: Any, *, context: Any = None) -> Any:
        """Return the answer in a call's `arguments`. Raises `Rejected`."""
        return self._extract_answer(Sanitizer().copy_arguments(arguments), context)

    def parse_value(self, text: str, *, context: Any = None) -> Any:
        """Return the answer in `text`, the JSON arguments of a native call. Raises `Rejected`."""
        return self._extract_answer(parse_arguments(text), context)

    def _extract_answer(self, arguments: dict[str, Any], context: Any) -> Any:
        answer, given = self._validate(arguments, True, context)
        if self.is_wrapped:
            answer, given = answer[WRAPPER_FIELD], given[WRAPPER_FIELD]
        if (
            given
            and isinstance(given, dict)
            and given.keys().isdisjoint(self.fields)
            and _ignored_all_fields(answer, given)
        ):
            remark = "has none of the fields that were asked for; give those, with nothing around them"
            raise make_rejection([ValidationIssue("invalid", (WRAPPER_FIELD,) if self.is_wrapped else (), remark)])
        return answer


def _ignored_all_fields(answer: Any, given: dict[str, Any]) -> bool:
    """Whether a type whose fields are all optional has ignored every field in `given`, and holds only defaults."""
    if names := getattr(type(answer), "model_fields", None):
        return not answer.model_fields_set and given.keys().isdisjoint(names)
    if is_dataclass(answer):
        values = {field: getattr(answer, field.name) for field in fields(answer)}
        only_defaults = all(not value or value == field.default for field, value in values.items())
        return only_defaults and given.keys().isdisjoint(field.name for field in values)
    return isinstance(answer, dict) and not answer
