"""What each provider accepts in a schema: patterns, keywords, constraints and size limits."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from duly.actions.schemas.nodes import Schema, SchemaAlternative, iter_schemas, iter_subschemas
from duly.core.serialization import format_json

# Look-around, back-references, word boundaries, Unicode classes, lazy or large counts, and anchors in the middle.
_UNSUPPORTED_SYNTAX = (
    r"\(\?(?!:)|\\[0-9bBkpPAZzcux]|\{\d*,?\d{3,},?\d*\}|[*+?}]\?|\[\^?\]|(?<=[^\[\\])\^|(?<!\\)\$(?!$)"
)

# The expansion of each escape. `\w` and `\s` have none, because in pydantic they match all of Unicode.
_ESCAPES_IN_CLASS = frozendict({"d": "0-9"} | {char: char for char in "./_:@+*?(){}|$"})
_ESCAPES_OUTSIDE_CLASS = (
    {"d": "[0-9]"} | {char: char for char in "-/_:@"} | {char: f"\\{char}" for char in ".()[]{}|*+?"}
)


def keep_portable_pattern(pattern: str) -> str | None:
    """Return `pattern` if the hosted providers accept it, and otherwise None.

    It must be anchored: any compatible server may be llama.cpp, which rejects the request otherwise.
    """
    return (
        pattern
        if pattern.startswith("^") and pattern.endswith("$") and not re.search(_UNSUPPORTED_SYNTAX, pattern)
        else None
    )


def expand_pattern_escapes(pattern: str) -> str | None:
    r"""Return `pattern` without escapes such as `\d`, for which llama.cpp drops the whole grammar, or else None."""
    if keep_portable_pattern(pattern) is None:
        return None
    try:
        return "".join(map(_expand_token, re.findall(r"\[(?:\\.|[^\]\\])*\]|\\.|.", pattern, re.DOTALL)))
    except KeyError:
        return None


def _expand_token(token: str) -> str:
    escapes = _ESCAPES_IN_CLASS if token.startswith("[") else _ESCAPES_OUTSIDE_CLASS
    return re.sub(r"\\(.)", lambda match: escapes[match[1]], token)


_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
_SIZES = frozenset({"minItems", "maxItems"})
_LENGTHS = frozenset({"minLength", "maxLength"})
_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})


@dataclass(frozen=True, slots=True)
class Dialect:
    """The subset of JSON Schema that a provider accepts. A constraint outside `keywords` moves to the description."""

    name: str
    keywords: frozenset[str]
    strict: bool = False  # the provider enforces the schema during decoding
    formats: frozenset[str] | None = None  # None allows every format
    pattern: Callable[[str], str | None] = keep_portable_pattern  # returns the pattern to send, or None
    forbidden_literal: re.Pattern[str] | None = None
    argument_name: re.Pattern[str] | None = None
    option_types: tuple[str, ...] = ("string", "integer", "number", "boolean")
    max_min_items: float = float("inf")
    # An object without additionalProperties is closed if more than this fraction of its fields is required.
    closing_threshold: float = 1
    open_values: bool = True  # whether maps and values of any type are accepted
    optional_fields: bool = True
    root_unions: bool = False
    recursion: bool = True
    required_recursion: bool = True


_PLAIN = Dialect(
    "plain",
    _BOUNDS | _SIZES | _LENGTHS | {"multipleOf", "pattern", "format", "uniqueItems", "default"},
    pattern=expand_pattern_escapes,  # llama.cpp compiles even a schema that is not strict
)
_OPENAI = Dialect(
    "openai",
    _BOUNDS | _SIZES | {"multipleOf", "pattern", "format"},
    strict=True,
    formats=_FORMATS,
    forbidden_literal=re.compile(r'["\\\x00-\x1f]'),
    closing_threshold=0,
    open_values=False,
    optional_fields=False,
)
_ANTHROPIC = Dialect(
    "anthropic",
    frozenset({"pattern", "format", "minItems", "default"}),
    strict=True,
    formats=_FORMATS | {"uri"},
    argument_name=re.compile(r"[A-Za-z0-9_.-]{1,64}"),
    max_min_items=1,
    closing_threshold=0,
    open_values=False,
    recursion=False,
)
_GEMINI = Dialect(
    "gemini",
    _SIZES | {"minimum", "maximum", "format", "prefixItems"},
    formats=frozenset({"date-time", "date", "time"}),
    option_types=("string", "integer", "number"),
    required_recursion=False,
)
_GRAMMAR = Dialect(
    "grammar",
    _BOUNDS | _SIZES | _LENGTHS | {"pattern", "format", "prefixItems"},
    strict=True,
    formats=frozenset({"date-time", "date", "time", "uuid"}),
    pattern=expand_pattern_escapes,
    closing_threshold=0.4,  # a grammar can express open objects, but small models add junk fields to them
    root_unions=True,
)

DIALECTS = frozendict({dialect.name: dialect for dialect in (_OPENAI, _ANTHROPIC, _GEMINI, _PLAIN, _GRAMMAR)})


def make_non_strict(dialect: Dialect) -> Dialect:
    """Return the dialect for a schema that the strict mode of `dialect` cannot express."""
    return replace(_PLAIN, name=dialect.name, pattern=dialect.pattern, argument_name=dialect.argument_name)


# Anthropic counts these over all the strict tools of one request: tools, optional fields, and fields that are unions.
ANTHROPIC_BUDGET = (20, 24, 16)
MAX_ANTHROPIC_SUBSCHEMAS = 2000  # Anthropic also rejects large grammars, at an undocumented size
MAX_ANTHROPIC_OPTIONAL_FIELDS = 12  # in one schema: "Schema is too complex" has been recorded for 13


def compute_anthropic_cost(schema: Schema) -> tuple[int, int, int]:
    """Return the share of `ANTHROPIC_BUDGET` that `schema` uses."""
    parts = list(islice(_iter_expanded(schema, schema.get("$defs", {})), MAX_ANTHROPIC_SUBSCHEMAS))
    optional = sum(len(part["properties"]) - len(part.get("required", ())) for part in parts if "properties" in part)
    if len(parts) == MAX_ANTHROPIC_SUBSCHEMAS or optional > MAX_ANTHROPIC_OPTIONAL_FIELDS:
        return MAX_ANTHROPIC_SUBSCHEMAS, 0, 0
    return 1, optional, sum("anyOf" in part for part in parts)


def _iter_expanded(schema: Schema, definitions: dict[str, Schema]) -> Iterator[Schema]:
    """Yield every subschema, repeating a definition at each reference to it."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield schema
    for part in iter_subschemas({key: value for key, value in schema.items() if key != "$defs"}):
        yield from _iter_expanded(part, definitions)


def fits_openai_limits(schema: Schema) -> bool:
    """Return whether `schema` is within the size limits of OpenAI's strict mode."""
    parts = list(iter_schemas(schema))
    names = [name for part in parts for name in part.get("properties", ())]
    enums = [part["enum"] for part in parts if "enum" in part]
    return (
        _measure_depth(schema) <= 10
        and len(names) <= 5000
        and sum(map(len, enums)) <= 1000
        and all(len(options) <= 250 or _sum_lengths(options) <= 15_000 for options in enums)
        and sum(map(_sum_lengths, [names, schema.get("$defs", ()), *enums])) <= 120_000
    )


def _measure_depth(schema: Schema) -> int:
    return (schema.get("type") == "object") + max(map(_measure_depth, iter_subschemas(schema)), default=0)


def _sum_lengths(values: Any) -> int:
    return sum(len(str(value)) for value in values)


_NUMERIC = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
CONDITIONS = ("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas")
KEYWORDS_BY_TYPE = frozendict(
    {
        "string": ("format", "pattern", "minLength", "maxLength"),
        "integer": _NUMERIC,
        "number": _NUMERIC,
        "array": ("minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains"),
        "object": ("minProperties", "maxProperties", "propertyNames", *CONDITIONS),
    }
)
_NO_OP_VALUES = frozendict({"minLength": 0, "minItems": 0, "minProperties": 0, "uniqueItems": False})
_MAX_EXACT_BOUND = 2**53  # a larger bound is rounded when it is compiled to a grammar


def split_constraints(alternative: SchemaAlternative, type_name: str, dialect: Dialect) -> tuple[Schema, list[str]]:
    """Return the keywords of a branch that `dialect` supports for `type_name`, and descriptions of the others."""
    found = [pair for part in alternative.parts for pair in _get_constraints(part, type_name)]
    supported: Schema = {}
    notes = []
    for keyword, value in found:
        if keyword not in supported and _supports_constraint(dialect, keyword, value):
            supported[keyword] = value
        elif keyword not in supported or supported[keyword] != value:
            notes.append(format_constraint(keyword, value))
    # Engines enforce only one of `format` and `pattern`, and silently drop the other.
    if dialect.strict and "format" in supported and "pattern" in supported:
        notes.append(format_constraint("pattern", supported.pop("pattern")))
    if "pattern" in supported:
        supported["pattern"] = dialect.pattern(supported["pattern"])
    return supported, list(dict.fromkeys(notes))


def describe_untyped_constraints(alternative: SchemaAlternative) -> list[str]:
    """Describe the constraints of a branch that declares no type. Each applies only to values of its own type."""
    return list(
        dict.fromkeys(
            format_constraint(*pair)
            for part in alternative.parts
            for type_name in KEYWORDS_BY_TYPE
            for pair in _get_constraints(part, type_name)
        )
    )


def format_constraint(keyword: str, value: Any) -> str:
    return f"{keyword}: {value if keyword in ('pattern', 'format') else format_json(value)}"


def _get_constraints(part: Schema, type_name: str) -> list[tuple[str, Any]]:
    declared = {keyword: part[keyword] for keyword in (*KEYWORDS_BY_TYPE.get(type_name, ()), "not") if keyword in part}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        # Draft 4 has a flag beside the bound.
        if isinstance(declared.get(exclusive), bool) and declared.pop(exclusive) and bound in declared:
            declared[exclusive] = declared.pop(bound)
    return [
        (keyword, value)
        for keyword, value in declared.items()
        if keyword not in _NO_OP_VALUES or value != _NO_OP_VALUES[keyword]
    ]


def _supports_constraint(dialect: Dialect, keyword: str, value: Any) -> bool:
    if keyword not in dialect.keywords:
        return False
    match keyword:
        case "format":
            return dialect.formats is None or value in dialect.formats
        case "pattern":
            return dialect.pattern(value) is not None
        case "minItems":
            return bool(value <= dialect.max_min_items)
        case "maxItems" | "maxLength":
            return bool(value <= 1000)  # a grammar unrolls every repetition
        case _:
            return bool(abs(value) <= _MAX_EXACT_BOUND)
