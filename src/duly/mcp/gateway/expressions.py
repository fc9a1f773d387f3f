"""The CEL expressions of a gateway's configuration: compilation, evaluation, and checks against a tool's schema."""

import logging
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

lazy import cel

from duly.actions import SchemaAction
from duly.actions.schemas.nodes import SchemaNode, resolve_schema
from duly.actions.schemas.validation import NUMBER
from duly.core.errors import suggest_name
from duly.mcp.client.definitions import declares_all_fields, find_default, is_decimal
from duly.mcp.context import JsonObject
from duly.web.config import get_paste_hint

logger = logging.getLogger("duly")

PRINCIPAL_FIELDS = ("id", "tenant", "scopes")
CEL_TYPES = ("int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type", "optional")
CEL_FUNCTIONS = (
    *("size", "contains", "startsWith", "endsWith", "matches", "has", "all", "exists", "exists_one", "filter", "map"),
    *("int", "uint", "double", "string", "bytes", "dyn", "type", "timestamp", "duration"),
    *("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"),
    *("getHours", "getMinutes", "getSeconds", "getMilliseconds"),
)
EVALUATION_HINTS = frozendict(
    {
        KeyError: "references a field that is absent. Test an optional field with has()",
        TypeError: "received a value of the wrong type. Convert it, for example with double() or string()",
    }
)

STRING_LITERAL = r"""(?:[rR]"[^"]*"|[rR]'[^']*'|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
FIELD_ACCESS = r"""\s*(?:\.\s*(\w+)\b(?!\s*\()|\[\s*["']([^"']+)["']\s*\])"""
COMPARISON = rf"\s*(?P<operator>[=!]=|[<>]=?)\s*(?:(?P<string>{STRING_LITERAL})(?!\s*\.)|(?P<number>-?\d))"
MACRO_VARIABLE = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|filter|map)\s*\(\s*(\w+)")

type LiteralType = Literal["number", "string", "numeric_string"]


class FieldReference(NamedTuple):
    """A reference to a field of a variable, such as `args.to.city`, and the literal that it is compared with."""

    variable: str
    fields: tuple[str, ...]
    is_presence_test: bool  # whether it is the argument of `has`
    operator: str | None
    literal_type: LiteralType | None


class Expression:
    """A compiled CEL expression.

    Args:
        source: The expression's text.
        variables: The variables that it may use.

    Raises:
        ValueError: `source` has a syntax error, or uses an unknown variable, function or field of `principal`.
    """

    def __init__(self, source: str, variables: Collection[str]) -> None:
        self.source = source
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            raise ValueError(_format_syntax_error(source, error)) from None
        self._used_variables = self._program.variables()
        self._validate_names(variables)

    def _validate_names(self, variables: Collection[str]) -> None:
        for name in set(self._used_variables) - {*variables, *CEL_TYPES, *MACRO_VARIABLE.findall(self.source)}:
            raise ValueError(f"`{name}` is not defined. The variables are {', '.join(variables)}; quote a string.")
        for name in self._program.functions():
            if name[0].isalpha() and name not in CEL_FUNCTIONS:
                raise ValueError(f"There is no function `{name}`.{suggest_name(name, CEL_FUNCTIONS)}")
        for name in self.get_referenced_fields("principal") - set(PRINCIPAL_FIELDS):
            raise ValueError(f"`principal` has no field `{name}`. Its fields are {', '.join(PRINCIPAL_FIELDS)}.")

    def get_referenced_fields(self, variable: str) -> set[str]:
        """Return the top-level fields of `variable` that the expression references."""
        return {reference.fields[0] for reference in self.find_references(variable)}

    def get_required_fields(self, variable: str) -> set[str]:
        """As `get_referenced_fields`, without the fields whose presence the expression tests with `has`."""
        tested = {
            each.fields[0] for each in self.find_references(variable) if each.is_presence_test and not each.fields[1:]
        }
        return self.get_referenced_fields(variable) - tested

    def find_references(self, variable: str) -> Iterator[FieldReference]:
        """Yield each reference to a field of `variable`, written as `args.amount` or as `args["amount"]`."""
        reference = rf"(?P<has>has\(\s*)?(?<![\w.]){variable}(?P<fields>(?:{FIELD_ACCESS})+)(?:{COMPARISON})?"
        for match in re.finditer(f"{STRING_LITERAL}|{reference}", self.source):
            if match["fields"]:
                fields = tuple(dotted or indexed for dotted, indexed in re.findall(FIELD_ACCESS, match["fields"]))
                yield FieldReference(variable, fields, bool(match["has"]), match["operator"], _get_literal_type(match))

    def evaluate(self, variables: dict[str, Any]) -> Any:
        try:
            return self._program.execute({name: variables[name] for name in self._used_variables if name in variables})
        except Exception as error:
            hint = EVALUATION_HINTS.get(type(error), "could not be evaluated")
            logger.warning("An expression %s. --verbose logs more.", hint)
            raise

    def evaluate_condition(self, variables: dict[str, Any]) -> bool:
        """Evaluate to a boolean. Any other type raises `TypeError`, so that `args.amount` does not pass as true."""
        if not isinstance(result := self.evaluate(variables), bool):
            raise TypeError(f"`{self.source}` must evaluate to true or false, not to a {type(result).__name__}.")
        return result


def _get_literal_type(comparison: re.Match[str]) -> LiteralType | None:
    if text := comparison["string"]:
        return "numeric_string" if NUMBER.fullmatch(text[1:-1]) else "string"
    return "number" if comparison["number"] else None


def _format_syntax_error(source: str, error: ValueError) -> str:
    match = re.search(r"<input>:(\d+):(\d+): (.*)", str(error))
    position = f" at line {match[1]}, column {match[2]}: {match[3].partition(' expecting')[0]}" if match else ""
    uses_other_operators = re.search(r"\b(and|or|not)\b|[^=!<>]=[^=]", source)
    hint = " CEL's operators are &&, ||, ! and ==." if uses_other_operators else get_paste_hint(source)
    return f"`{source}` is not valid CEL{position}.{hint}"


def find_schema_mismatches(
    expression: Expression, variable: str, schema: JsonObject, key_argument: str | None
) -> dict[str, bool]:
    """Check the expression's references to `variable` against the schema of that variable.

    Returns:
        Each message, and whether its mismatch is fatal. With `has` or `==`, a mismatch silently gives a wrong result
        and so is fatal. Any other mismatch raises an error at evaluation, which rejects the call.
    """
    try:
        root = resolve_schema(SchemaAction(variable, "", schema).schema)
    except ValueError:
        return {}  # an invalid schema cannot show an error in the expression
    references = list(expression.find_references(variable))
    read_paths = {
        reference.fields[:length]
        for reference in references
        for length in range(len(reference.fields) + 1 - reference.is_presence_test)
    }
    mismatches: dict[str, bool] = {}
    for reference in references:
        for message, is_fatal in _check_reference(reference, root, key_argument, reference.fields in read_paths):
            mismatches[message] = is_fatal or mismatches.get(message, False)
    return mismatches


def _check_reference(
    reference: FieldReference, node: SchemaNode, key_argument: str | None, is_value_read: bool
) -> Iterator[tuple[str, bool]]:
    """`is_value_read` is whether the expression uses the field's value, as `has(args.force) && args.force` does."""
    is_argument = reference.variable == "args"
    if is_argument and reference.fields[0] == key_argument:
        yield f"The tool has no argument `{key_argument}`. Use the variable `key`.", reference.is_presence_test
        return
    for depth, name in enumerate(reference.fields):
        if name not in node.field_indexes:
            if declares_all_fields(node, is_root=not depth):
                parent = ".".join((reference.variable, *reference.fields[:depth]))
                subject = "The tool has no argument" if parent == "args" else f"`{parent}` has no field"
                yield f"{subject} `{name}`.{suggest_name(name, node.field_names)}", reference.is_presence_test
            return
        node = node.get_child(name)
    path = ".".join((reference.variable, *reference.fields))
    if is_argument and not is_value_read and find_default(node) not in ([], [None]):
        yield f"`{path}` has a default, so `has({path})` is always true. Compare its value.", True
    if reference.literal_type == "numeric_string" and is_argument and is_decimal(node):
        yield f"A numeric string in `{path}` is converted to a number. Remove the quotes.", True
    elif reference.literal_type:
        json_type = "number" if reference.literal_type == "number" else "string"
        if not node.types & ({"number", "integer"} if json_type == "number" else {"string"}):
            yield f"`{path}` is compared with a {json_type}, but has another type.", reference.operator in ("==", "!=")
