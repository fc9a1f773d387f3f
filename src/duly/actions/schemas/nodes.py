"""Compiles a JSON Schema of any draft, and resolves its references and combinators to a tree of nodes.

The nodes over-approximate: they may allow what the schema forbids, but never forbid what it allows.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache, reduce
from operator import getitem
from typing import Any, cast
from urllib.parse import unquote, urldefrag, urljoin
lazy from copy import deepcopy

lazy import jsonschema_rs

from duly.actions.validation import get_json_type, is_json_member, to_decimal

Schema = dict[str, Any]

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})
_MAPPING_KEYWORDS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
_BASE_URI = "file:///schema"  # a base for relative ids; it is never read

_DRAFTS = frozendict(
    {
        "draft-04": "http://json-schema.org/draft-04/schema#",
        "draft-06": "http://json-schema.org/draft-06/schema#",
        "draft-07": "http://json-schema.org/draft-07/schema#",
        "2019-09": "https://json-schema.org/draft/2019-09/schema",
        "2020-12": "https://json-schema.org/draft/2020-12/schema",
    }
)
# A schema that names no draft is read as the newest, unless one of these keywords has an older draft's form.
_DRAFT_BY_LEGACY_KEYWORD = frozendict(
    {"items": "2019-09", "exclusiveMinimum": "draft-04", "exclusiveMaximum": "draft-04"}
)
_TYPE_LIST = '"string", "integer", "number", "boolean", "array", "object" and "null"'
# In JavaScript the hyphen of [\w-.] is literal. The validator requires it to be escaped.
_UNESCAPED_HYPHEN = re.compile(r"(?<=[^\\]\\[wdsWDS])-")
# The validator supports each of these formats only from the draft that introduced it.
_LATE_FORMATS = (
    "duration",
    "idn-hostname",
    "iri",
    "iri-reference",
    "json-pointer",
    "relative-json-pointer",
    "uri-reference",
    "uri-template",
    "uuid",
)
Parts = tuple[Schema, ...]
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
MAX_COMBINATIONS = 256
_SCALAR_TYPES = frozendict({str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"})


def iter_subschemas(schema: Schema) -> Iterator[Schema]:
    """Yield the direct subschemas of `schema`. A reference may point under any keyword, so unknown ones count."""
    for keyword, value in schema.items():
        if keyword not in _DATA_KEYWORDS:
            children = value.values() if keyword in _MAPPING_KEYWORDS and isinstance(value, dict) else value
            for part in [children] if isinstance(children, dict) or not hasattr(children, "__iter__") else children:
                if isinstance(part, dict):
                    yield part


def iter_schemas(schema: Schema) -> Iterator[Schema]:
    """Yield `schema` and its subschemas at every depth."""
    yield schema
    for part in iter_subschemas(schema):
        yield from iter_schemas(part)


def _get_id_keyword(root: Schema) -> str:
    return "id" if "draft-04" in str(root.get("$schema")) else "$id"


class ReferenceIndex:
    """An index of one document's ids and anchors."""

    def __init__(self, root: Schema) -> None:
        self._id = _get_id_keyword(root)
        self._bases: dict[int, str] = {}
        self._targets: dict[str, Any] = {_BASE_URI: root}
        self._add_schema(root, _BASE_URI)

    def _add_schema(self, schema: Schema, base: str) -> None:
        if isinstance(name := schema.get(self._id), str):
            base, anchor = _join_reference(base, name)
            self._targets.setdefault(f"{base}#{anchor}" if anchor else base, schema)
            self._targets.setdefault(base, schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in schema:
                self._targets.setdefault(f"{base}#{schema[keyword]}", schema)
        self._bases[id(schema)] = base
        for part in iter_subschemas(schema):
            self._add_schema(part, base)

    def resolve_reference(self, schema: Schema, reference: str) -> Any:
        """Return the target of a `reference` in `schema`, or `True`, which allows anything, if it is external."""
        document, fragment = _join_reference(self._bases.get(id(schema), _BASE_URI), reference)
        if fragment and not fragment.startswith("/"):
            return self._targets.get(f"{document}#{fragment}", True)
        try:
            target = self._targets[document]
            for step in unquote(fragment).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except LookupError, TypeError, ValueError:
            return True
        return target


def _join_reference(base: str, reference: str) -> tuple[str, str]:
    # urljoin would drop a base such as a URN.
    return (base, reference[1:]) if reference.startswith("#") else urldefrag(urljoin(base, reference))


def wrap_schema(schema: Schema, name: str) -> Schema:
    """Return an object schema whose only field `name` is `schema`, with its references rebased."""
    inner = deepcopy(schema)
    _rebase_references(inner, f"#/properties/{name}", _get_id_keyword(schema))
    draft = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
    return {**draft, "type": "object", "properties": {name: inner}, "required": [name], "additionalProperties": False}


def _rebase_references(schema: Schema, new_root: str, id_name: str) -> None:
    if isinstance(name := schema.get(id_name), str) and name.partition("#")[0]:
        return  # a subschema with an id is the base of its own references
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        schema["$ref"] = new_root + reference[1:]
    for part in iter_subschemas(schema):
        _rebase_references(part, new_root, id_name)


def compile_schema(schema: Schema) -> tuple[Schema, jsonschema_rs.Validator]:
    """Compile a schema of any draft. Every format is asserted, and nothing is fetched.

    Args:
        schema: The schema. A pattern that the validator would misread is repaired in place.

    Returns:
        The schema, with `$schema` set if it needs an old draft, and its validator.

    Raises:
        ValueError: If `schema` is invalid.
    """
    if draft := re.search("|".join(_DRAFTS), str(schema.get("$schema"))):
        schema = {**schema, "$schema": _DRAFTS[draft[0]]}
    is_old_draft = re.search(r"draft-0\d", str(schema.get("$schema")))
    formats = {name: _compile_format(name) for name in _LATE_FORMATS} if is_old_draft else None
    try:
        return schema, jsonschema_rs.validator_for(
            schema, formats=formats, validate_formats=True, offline=True, mask="it"
        )
    except jsonschema_rs.ValidationError as error:
        keyword = str(error.instance_path[-1]) if error.instance_path else ""
        if "$schema" not in schema and keyword in _DRAFT_BY_LEGACY_KEYWORD and isinstance(error.instance, list | bool):
            return compile_schema({"$schema": _DRAFT_BY_LEGACY_KEYWORD[keyword], **schema})
        if keyword == "pattern" and (repaired := _UNESCAPED_HYPHEN.sub(r"\\-", str(error.instance))) != str(
            error.instance
        ):
            reduce(getitem, error.instance_path[:-1], cast("Any", schema))["pattern"] = repaired
            return compile_schema(schema)
        location = "/".join(map(str, error.instance_path))
        message = (
            f"the types are {_TYPE_LIST}" if keyword == "type" and isinstance(error.instance, str) else error.message
        )
        raise ValueError(f"at {location}, {message}" if location else message) from None
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(error.message) from None


@cache
def _compile_format(name: str) -> Callable[[Any], bool]:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Callable[[str], bool]:
    """Return a predicate that matches `pattern` with the validator's own regular expression engine."""
    return jsonschema_rs.Draft202012Validator({"pattern": pattern}).is_valid


def resolve_schema(schema: Schema) -> SchemaNode:
    """Return the root node of `schema`."""
    return SchemaDocument(schema).get_node([[schema]])


class SchemaDocument:
    """One schema and a cache of its nodes. Equal nodes are the same object, which makes recursion detectable."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.is_simplified = False  # whether a union was dropped because of MAX_COMBINATIONS
        self._applies_ref_siblings = not re.search(r"draft-0\d", root.get("$schema", ""))
        self._nodes: dict[tuple[tuple[int, ...], ...], SchemaNode] = {}
        self._expanded: dict[int, list[Parts]] = {}
        self._adopted: list[Schema] = []

    @cached_property
    def references(self) -> ReferenceIndex:
        return ReferenceIndex(self.root)

    def get_node(self, alternatives: Iterable[Iterable[Any]]) -> SchemaNode:
        """Return the node at which all the schemas of any one of `alternatives` apply."""
        found = {tuple(map(id, parts)): parts for schemas in alternatives for parts in self._expand_all(schemas)}
        key = tuple(found)
        if key not in self._nodes:
            candidates = (SchemaAlternative(self, parts) for parts in found.values())
            self._nodes[key] = SchemaNode(self, tuple(alternative for alternative in candidates if alternative.types))
        return self._nodes[key]

    def add_schema(self, schema: Schema) -> SchemaNode:
        """Return the node of a new schema that is composed of this document's subschemas."""
        self._adopted.append(schema)  # keeps it alive: the caches are keyed by id(), which must not be reused
        return self.get_node([[schema]])

    def _expand_all(self, schemas: Iterable[Any], ancestors: tuple[int, ...] = ()) -> list[Parts]:
        combined: list[Parts] = [()]
        for schema in schemas:
            combined = self._multiply_alternatives(combined, self._expand_schema(schema, ancestors))
        return combined

    def _multiply_alternatives(self, left: list[Parts], right: list[Parts]) -> list[Parts]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_COMBINATIONS:
            self.is_simplified = True
            return left
        return [tuple({id(part): part for part in (*a, *b)}.values()) for a in left for b in right]

    def _expand_schema(self, schema: Any, ancestors: tuple[int, ...]) -> list[Parts]:
        """Return `schema` as alternatives, each a tuple of subschemas whose own keywords all apply."""
        if not isinstance(schema, dict) or id(schema) in ancestors:
            return [] if schema is False else [()]
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = self._expand_combinators(schema, (*ancestors, id(schema)))
        return self._expanded[id(schema)]

    def _expand_combinators(self, schema: Schema, ancestors: tuple[int, ...]) -> list[Parts]:
        targets = [
            self.references.resolve_reference(schema, schema[keyword]) for keyword in REFERENCES if keyword in schema
        ]
        if "$ref" in schema and not self._applies_ref_siblings:
            schema = {keyword: schema[keyword] for keyword in ("description", "default") if keyword in schema}
        combined = self._multiply_alternatives(
            [(schema,)], self._expand_all([*targets, *schema.get("allOf", ())], ancestors)
        )
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = (parts for branch in schema[keyword] for parts in self._expand_schema(branch, ancestors))
                combined = self._multiply_alternatives(
                    combined, list({tuple(map(id, parts)): parts for parts in branches}.values())
                )
        return combined


class SchemaAlternative:
    """One alternative of a node: the conjunction of the subschemas in `parts`."""

    def __init__(self, document: SchemaDocument, parts: Parts) -> None:
        self.document = document
        self.parts = parts
        self.options = self._compute_options()
        self.types = self._compute_types()

    def get_keyword_values(self, keyword: str) -> list[Any]:
        """Return the value of `keyword` in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def _compute_options(self) -> list[Any] | None:
        lists = [[value] for value in self.get_keyword_values("const")] + self.get_keyword_values("enum")
        return (
            [option for option in lists[0] if all(is_json_member(option, rest) for rest in lists[1:])]
            if lists
            else None
        )

    def _compute_types(self) -> tuple[str, ...]:
        allowed = [[names] if isinstance(names, str) else names for names in self.get_keyword_values("type")]
        if self.options is not None:
            allowed.append([get_option_type(option) for option in self.options])
        return tuple(
            name
            for name in TYPES
            if all(name in names or (name == "integer" and "number" in names) for names in allowed)
        )

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        """The declared fields of an object, in order."""
        return tuple(dict.fromkeys(name for fields in self.get_keyword_values("properties") for name in fields))

    @cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in self.get_keyword_values("required") for name in names))

    @cached_property
    def is_closed(self) -> bool:
        """Whether an object may have no fields but the declared ones."""
        forbids_extras = False in (
            *self.get_keyword_values("additionalProperties"),
            *self.get_keyword_values("unevaluatedProperties"),
        )
        return forbids_extras and not any(self.get_keyword_values("patternProperties"))

    @property
    def declares_extra_fields(self) -> bool:
        """Whether an object explicitly allows undeclared fields, as opposed to not forbidding them."""
        extras = (*self.get_keyword_values("additionalProperties"), *self.get_keyword_values("unevaluatedProperties"))
        return any(extra is not False for extra in extras) or any(self.get_keyword_values("patternProperties"))

    @cached_property
    def prefix_length(self) -> int:
        """The number of leading array items that have a schema of their own."""
        return max((len(_split_item_schemas(part)[0]) for part in self.parts), default=0)

    def get_subschemas(self, step: str | int) -> list[Any]:
        """Return the schemas that apply to the field or item `step`."""
        if isinstance(step, int):
            return [first[step] if step < len(first) else rest for first, rest in map(_split_item_schemas, self.parts)]
        return [schema for part in self.parts for schema in _get_field_schemas(part, step)]

    def get_child(self, step: str | int) -> SchemaNode:
        return self.document.get_node([self.get_subschemas(step)])

    def accepts_value(self, value: Any, type_name: str) -> bool:
        """Return whether `value`, of the JSON type `type_name`, has an allowed type and is an allowed option."""
        return type_name in self.types and (self.options is None or is_json_member(value, self.options))


def get_option_type(option: Any) -> str:
    type_name = get_json_type(option)
    return (
        "integer"
        if type_name == "number" and to_decimal(option) == to_decimal(option).to_integral_value()
        else type_name
    )


def _split_item_schemas(part: Schema) -> tuple[list[Any], Any]:
    items = part.get("items", True)
    if isinstance(items, list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items


def _get_field_schemas(part: Schema, name: str) -> list[Any]:
    found = [part["properties"][name]] if name in part.get("properties", ()) else []
    if patterns := part.get("patternProperties"):
        found += [schema for pattern, schema in patterns.items() if compile_pattern(pattern)(name)]
    return found or [part.get("additionalProperties", True)]


class SchemaNode:
    """The schema at one position in a value. The value must match one of the alternatives."""

    def __init__(self, document: SchemaDocument, alternatives: tuple[SchemaAlternative, ...]) -> None:
        self.document = document
        self.alternatives = alternatives
        self.types = frozenset(name for alternative in alternatives for name in alternative.types)
        self.unrestricted_types = frozenset(
            name for alternative in alternatives if alternative.options is None for name in alternative.types
        )
        # The Python types of the scalars that are valid here without coercion.
        self.scalar_types = frozenset(
            python_type for python_type, name in _SCALAR_TYPES.items() if name in self.unrestricted_types
        )
        self._children: dict[str | int, SchemaNode] = {}

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for alternative in self.alternatives for name in alternative.field_names))

    @cached_property
    def shared_parts(self) -> Parts:
        """The subschemas that apply in every alternative."""
        shared_ids = set.intersection(*({id(part) for part in alternative.parts} for alternative in self.alternatives))
        return tuple(part for part in self.alternatives[0].parts if id(part) in shared_ids)

    @cached_property
    def field_indexes(self) -> dict[str | int, int]:
        return {name: rank for rank, name in enumerate(self.field_names)}

    @cached_property
    def prefix_length(self) -> int:
        return max((alternative.prefix_length for alternative in self.alternatives), default=0)

    def accepts_value(self, value: Any) -> bool:
        type_name = get_json_type(value)
        return type_name in self.unrestricted_types or any(
            alternative.accepts_value(value, type_name) for alternative in self.alternatives
        )

    def get_child(self, step: str | int) -> SchemaNode:
        """Return the node of the field or item `step`, over all the alternatives."""
        if cached := self._children.get(step):
            return cached
        if isinstance(step, int) and step > self.prefix_length:
            return self.get_child(self.prefix_length)
        type_name = "array" if isinstance(step, int) else "object"
        child = self.document.get_node(
            alternative.get_subschemas(step) for alternative in self.alternatives if type_name in alternative.types
        )
        if isinstance(step, int) or step in self.field_indexes:  # other names come from a model and are unbounded
            self._children[step] = child
        return child

    @cached_property
    def object_nodes(self) -> list[SchemaNode]:
        """One node for each alternative that allows an object."""
        return [
            SchemaNode(self.document, (alternative,))
            for alternative in self.alternatives
            if "object" in alternative.types
        ]
