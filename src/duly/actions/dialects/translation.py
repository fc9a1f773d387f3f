"""Rewrites an action's schema in a provider's dialect, and maps replies back to the original."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from duly.actions.dialects.definitions import (
    ANTHROPIC_BUDGET,
    CONDITIONS,
    DIALECTS,
    Dialect,
    compute_anthropic_cost,
    describe_untyped_constraints,
    fits_openai_limits,
    format_constraint,
    make_non_strict,
    split_constraints,
)
from duly.actions.schemas.nodes import (
    TYPES,
    Schema,
    SchemaAlternative,
    SchemaNode,
    get_option_type,
    iter_schemas,
    resolve_schema,
)
from duly.actions.schemas.validation import Coercer, count_tag_mismatches
from duly.actions.types import Action, make_sent_name
from duly.core.serialization import encode_json, format_json

MAX_INLINE_BYTES = 1000  # a larger repeated subschema is moved to $defs
MAX_SCHEMA_DEPTH = 60
_TYPE_HINTS = frozendict(
    {"object": ("properties", "additionalProperties", "patternProperties"), "array": ("items", "prefixItems")}
)
_NON_STRUCTURAL_KEYWORDS = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "description", "title", "default", "examples", "discriminator"}
)


@dataclass(frozen=True, slots=True)
class Translation:
    """An action in one dialect: the `name` and `schema` to send, and whether to request `strict` mode."""

    name: str
    schema: dict[str, Any]
    strict: bool
    null_schema: SchemaNode | None = field(default=None, repr=False)  # the original schema, if null may mean absent
    arguments: Mapping[str, str] = field(default_factory=dict)  # the original names of those that were renamed
    cost: tuple[int, ...] = ()  # its share of a request's budget for strict tools

    @property
    def is_identity(self) -> bool:
        """Whether replies need no mapping back."""
        return self.null_schema is None and not self.arguments

    def restore(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Map a reply's arguments back to the original schema.

        Args:
            arguments: The arguments as the model wrote them. They are not modified.

        Returns:
            The arguments under their original names, without placeholder nulls. They still need validation.
        """
        if self.arguments:
            # If a reply gives an argument under both names, both stay, and the validator reports it.
            names = {sent: name for sent, name in self.arguments.items() if name not in arguments}
            arguments = {names.get(name, name): value for name, value in arguments.items()}
        if self.null_schema is not None and b"null" in encode_json(arguments):
            arguments = _NullPlaceholderRemover().coerce_value(arguments, self.null_schema)
        return arguments


class _NullPlaceholderRemover(Coercer):
    """Drops the nulls that represent absent fields, and converts nothing."""

    def convert_value(self, value: Any, node: SchemaNode, remaining_depth: int) -> Any:
        return value

    def compute_distance(self, value: dict[Any, Any], branch: SchemaNode) -> tuple[int, ...]:
        # A strict reply has all the fields of its branch, and no others.
        unfilled = sum(
            value.get(name) is None and not branch.get_child(name).accepts_value(None)
            for name in branch.alternatives[0].required
        )
        return count_tag_mismatches(value, branch), len(value.keys() ^ branch.field_indexes.keys()), unfilled


def translate(action: Action, dialect: Dialect | str) -> Translation:
    """Translate an action's schema for a provider. The result is cached on the action.

    Args:
        action: The action.
        dialect: A `Dialect`, or its name in `DIALECTS`.

    Returns:
        The translation, which is strict if the dialect's strict mode keeps the schema's meaning.

    Raises:
        KeyError: If `dialect` is an unknown name.
    """
    definition = DIALECTS[dialect] if isinstance(dialect, str) else dialect
    cached: Translation | None = action.translations.get(definition.name)
    if cached is None:
        try:
            cached = _build_translation(action, definition)
        except StrictModeError:
            cached = _build_translation(action, make_non_strict(definition))
        action.translations[definition.name] = cached
    return cached


def translate_all(actions: Iterable[Action], dialect: Dialect | str) -> list[Translation]:
    """Translate the tools of one request.

    Args:
        actions: The actions, in the order in which they are sent.
        dialect: A `Dialect`, or its name in `DIALECTS`.

    Returns:
        One translation for each action. Those past the request's budget for strict tools are not strict.

    Raises:
        KeyError: If `dialect` is an unknown name.
    """
    translations = [translate(action, dialect) for action in actions]
    remaining: tuple[int, ...] = ANTHROPIC_BUDGET
    for index, translation in enumerate(translations):
        if translation.cost:
            after = tuple(available - cost for available, cost in zip(remaining, translation.cost, strict=True))
            if min(after) >= 0:
                remaining = after
            else:
                translations[index] = replace(translation, strict=False)
    return translations


def _build_translation(action: Action, dialect: Dialect) -> Translation:
    if not dialect.optional_fields and action.strict_erases_unset:
        raise StrictModeError
    root = resolve_schema(action.schema)
    if len(root.object_nodes) > 1 and not dialect.root_unions:
        root = merge_root_union(root)
    writer = SchemaWriter(dialect, action.sent_name)
    schema, names = rename_arguments(writer.write_root(root), dialect)
    cost = compute_anthropic_cost(schema) if dialect is DIALECTS["anthropic"] else ()
    exceeds_budget = any(spent > budget for spent, budget in zip(cost, ANTHROPIC_BUDGET, strict=False))
    if exceeds_budget or (dialect is DIALECTS["openai"] and not fits_openai_limits(schema)):
        raise StrictModeError
    return Translation(
        action.sent_name, schema, dialect.strict, root if writer.has_null_placeholders else None, names, cost
    )


def merge_root_union(root: SchemaNode) -> SchemaNode:
    """Merge a union of objects into one object with all their fields, and describe the valid combinations."""
    alternatives = [branch.alternatives[0] for branch in root.object_nodes]
    names = dict.fromkeys(
        name for alternative in alternatives for name in (*alternative.field_names, *alternative.required)
    )
    descriptions = [part["description"] for part in root.shared_parts if "description" in part]
    forms = " | ".join(dict.fromkeys(map(_describe_branch, alternatives)))
    schema: Schema = {
        "type": "object",
        "description": " ".join([*descriptions, f"Give one of: {forms}."]),
        "properties": {name: _merge_field(name, alternatives) for name in names},
        "required": [name for name in names if all(name in alternative.required for alternative in alternatives)],
    }
    if all(alternative.is_closed for alternative in alternatives):
        schema["additionalProperties"] = False
    elif any(alternative.declares_extra_fields for alternative in alternatives):
        schema["additionalProperties"] = True
    return root.document.add_schema(schema)


def _merge_field(name: str, alternatives: list[SchemaAlternative]) -> Schema:
    declaring = [alternative for alternative in alternatives if name in alternative.field_names] or alternatives
    return {"anyOf": [{"allOf": alternative.get_subschemas(name)} for alternative in declaring]}


def _describe_branch(alternative: SchemaAlternative) -> str:
    fields = []
    for name in dict.fromkeys([*alternative.field_names, *alternative.required]):
        options = [
            option for branch in alternative.get_child(name).alternatives for option in branch.options or (..., ...)
        ]
        fixed = f": {format_json(options[0])}" if len(options) == 1 else ""
        fields.append(f"{name}{'' if name in alternative.required else '?'}{fixed}")
    return f"{{{', '.join(fields)}}}"


def rename_arguments(schema: Schema, dialect: Dialect) -> tuple[Schema, dict[str, str]]:
    """Return `schema` with argument names that the provider accepts, and a map from each new name to the original."""
    allowed = dialect.argument_name
    substitutes = {
        name: _make_substitute_name(name)
        for name in schema.get("properties", ())
        if allowed and not allowed.fullmatch(name)
    }
    if not substitutes:
        return schema, {}
    properties = {
        substitutes.get(name, name): _add_name_to_description(part, name) if name in substitutes else part
        for name, part in schema["properties"].items()
    }
    required = [substitutes.get(name, name) for name in schema["required"]]
    return {**schema, "properties": properties, "required": required}, {new: old for old, new in substitutes.items()}


def _make_substitute_name(name: str) -> str:
    return f"{make_sent_name(name)[:55]}_{zlib.crc32(name.encode()):08x}" if name.isascii() else make_sent_name(name)


def _add_name_to_description(part: Schema, name: str) -> Schema:
    description = f"{name}: {part['description']}" if "description" in part else name
    return {**({"anyOf": [part]} if "$ref" in part else part), "description": description}


class StrictModeError(Exception):
    """The dialect's strict mode cannot express a schema without changing its meaning."""


@dataclass(slots=True)
class _VisitedContainer:
    """An object or array schema that the writer has entered. `schema` is None until it is complete."""

    optional_depth: int
    schema: Schema | None = None
    reference: Schema | None = None


class SchemaWriter:
    """Rewrites one schema in a dialect. The result allows all that the original does, except undeclared fields.

    `has_null_placeholders` records whether a null in a reply may represent an absent field.
    """

    def __init__(self, dialect: Dialect, prefix: str) -> None:
        self.dialect = dialect
        self.prefix = prefix
        self.has_null_placeholders = False
        self.definitions: dict[str, Schema] = {}
        self._visited: dict[tuple[Any, ...], _VisitedContainer] = {}
        self._optional_depth = 0
        self._depth = 0

    def write_root(self, node: SchemaNode) -> Schema:
        branches = [
            self._write_branch(alternative, "object", alternative.parts)
            for alternative in node.alternatives
            if "object" in alternative.types
        ]
        if node.document.is_simplified and not self.dialect.open_values:
            raise StrictModeError
        schema = (
            _make_union(branches) if branches else {"type": "object", "properties": {}, "additionalProperties": False}
        )
        return {**schema, "$defs": self.definitions} if self.definitions else schema

    def write_node(self, node: SchemaNode, nullable: bool = False) -> Schema:
        shared = node.shared_parts
        branches = []
        for alternative in node.alternatives:
            own_parts = tuple(part for part in alternative.parts if not any(part is other for other in shared))
            # A title usually repeats a field's name, but it may be the only difference between branches.
            titles = [
                {"description": part["title"]} for part in own_parts if "title" in part and "description" not in part
            ]
            branches += [
                self._write_branch(alternative, type_name, (*titles, *own_parts))
                for type_name in _get_types_to_write(alternative)
            ]
        schema = _make_union([*branches, {"type": "null"}] if nullable else branches)
        defaults = [part["default"] for part in shared if "default" in part][:1]
        if defaults and "default" in self.dialect.keywords and "$ref" not in schema and node.accepts_value(defaults[0]):
            schema = {**schema, "default": defaults.pop()}
        notes = [format_constraint("default", value) for value in defaults if value is not None]
        notes += [format_constraint("examples", part["examples"]) for part in shared if part.get("examples")]
        return _add_description(schema, shared, notes)

    def _write_branch(self, alternative: SchemaAlternative, type_name: str, own_parts: tuple[Schema, ...]) -> Schema:
        if type_name == "any":
            return _add_description(self._write_any(), own_parts, describe_untyped_constraints(alternative))
        supported, notes = split_constraints(alternative, type_name, self.dialect)
        if alternative.options is not None and type_name != "null":
            options = [option for option in alternative.options if _has_type(option, type_name)]
            if self._supports_options(options, type_name):
                return _add_description({"type": type_name, "enum": options}, own_parts, [])
            notes.append(format_constraint("enum", options))
        if type_name not in ("object", "array"):
            return _add_description({"type": type_name, **supported}, own_parts, notes)
        schema = self._write_container(alternative, type_name, supported, notes, inline=self._depth == 0)
        return _add_description(schema, own_parts, notes)

    def _supports_options(self, options: list[Any], type_name: str) -> bool:
        pattern = self.dialect.forbidden_literal
        return type_name in self.dialect.option_types and not (pattern and any(pattern.search(str(o)) for o in options))

    def _write_any(self) -> Schema:
        if not self.dialect.open_values:
            raise StrictModeError
        return {}

    def _write_container(
        self, alternative: SchemaAlternative, type_name: str, supported: Schema, notes: list[str], inline: bool
    ) -> Schema:
        """Write an object or array inline, or as a reference if it is recursive, or is large and repeated."""
        key = (type_name, *(id(part) for part in alternative.parts if not part.keys() <= _NON_STRUCTURAL_KEYWORDS))
        visited = self._visited.get(key)
        if self._depth > MAX_SCHEMA_DEPTH or (visited and visited.schema is None and not self._may_recur(visited)):
            notes.append("it has the same form as the one that holds it" if visited else "its form is too deep to show")
            return self._write_any()
        if visited is None:
            visited = self._visited[key] = _VisitedContainer(self._optional_depth)
            self._depth += 1
            content = (
                self._write_object(alternative, notes)
                if type_name == "object"
                else self._write_array(alternative, notes)
            )
            visited.schema = {"type": type_name, **supported, **content}
            self._depth -= 1
        elif visited.reference is None and (
            visited.schema is None or len(encode_json(visited.schema)) > MAX_INLINE_BYTES
        ):
            name = f"{self.prefix}_{len(self.definitions) + 1}"
            self.definitions[name] = {}
            visited.reference = {"$ref": f"#/$defs/{name}"}
        if visited.reference and visited.schema:
            self.definitions[visited.reference["$ref"].rpartition("/")[2]] = visited.schema
        return (visited.schema if inline else visited.reference or visited.schema) or {}

    def _may_recur(self, visited: _VisitedContainer) -> bool:
        return self.dialect.recursion and (
            self.dialect.required_recursion or self._optional_depth > visited.optional_depth
        )

    def _write_array(self, alternative: SchemaAlternative, notes: list[str]) -> Schema:
        count = alternative.prefix_length
        nodes = [alternative.get_child(index) for index in range(count + 1)]
        max_length = min(
            [
                *alternative.get_keyword_values("maxItems"),
                *(index for index, node in enumerate(nodes) if not node.alternatives),
            ],
            default=count + 1,
        )
        nodes = nodes[: int(max_length)]
        if not nodes:
            notes.append("it must be empty")
            return {"items": {"type": "null"}}
        written = [self.write_node(node) for node in nodes]
        if not count or all(item == written[0] for item in written):
            return {"items": written[0]}
        if "prefixItems" not in self.dialect.keywords:
            notes.append(
                format_constraint("the first items, in order", [item.get("type", "any") for item in written[:count]])
            )
            return {"items": _make_union(written)}
        if len(written) > count:
            return {"prefixItems": written[:count], "items": written[count]}
        return {"prefixItems": written, "items": _make_union(written), "maxItems": len(written)}

    def _write_object(self, alternative: SchemaAlternative, notes: list[str]) -> Schema:
        properties, required = {}, []
        for name in dict.fromkeys([*alternative.field_names, *alternative.required]):
            if alternative.get_child(name).alternatives:
                properties[name] = self._write_field(alternative, name)
                if name in alternative.required or not self.dialect.optional_fields:
                    required.append(name)
        schema: Schema = {"properties": properties, "required": required}
        if alternative.is_closed or (self.dialect.strict and self._is_record(alternative)):
            return {**schema, "additionalProperties": False}
        extras = self._write_extra_fields(alternative, notes)
        # llama.cpp treats a missing additionalProperties as false.
        return {**schema, "additionalProperties": extras or True} if extras or self.dialect.strict else schema

    def _write_field(self, alternative: SchemaAlternative, name: str) -> Schema:
        node = alternative.get_child(name)
        if self.dialect.forbidden_literal and self.dialect.forbidden_literal.search(name):
            raise StrictModeError
        if name in alternative.required:
            return self.write_node(node)
        null_means_absent = not self.dialect.optional_fields and not node.accepts_value(None)
        self.has_null_placeholders |= null_means_absent
        if (
            not self.dialect.optional_fields
            and not null_means_absent
            and not node.alternatives[0].get_keyword_values("default")
        ):
            raise StrictModeError  # null and absent may differ, and there is no default to send in place of absent
        self._optional_depth += 1
        written = self.write_node(node, nullable=null_means_absent)
        self._optional_depth -= 1
        return written

    def _is_record(self, alternative: SchemaAlternative) -> bool:
        """Return whether an object probably declares all its fields, although it does not forbid others."""
        if alternative.declares_extra_fields:
            return False
        conditions = [{keyword: value} for keyword in CONDITIONS for value in alternative.get_keyword_values(keyword)]
        for part in (part for condition in conditions for part in iter_schemas(condition)):
            if "$ref" in part or not {*part.get("properties", ()), *part.get("required", ())} <= {
                *alternative.field_names
            }:
                return False
        if not alternative.field_names:  # a free-form object, unless it is the arguments of an action that takes none
            return self._depth == 1 and bool(alternative.get_keyword_values("properties"))
        # An object with no required fields usually holds settings, of which the schema lists only some.
        return len(alternative.required) > self.dialect.closing_threshold * len(alternative.field_names)

    def _write_extra_fields(self, alternative: SchemaAlternative, notes: list[str]) -> Schema:
        self._write_any()
        others = [
            part.get("additionalProperties", True) for part in alternative.parts if "patternProperties" not in part
        ]
        alternatives = [others]
        for part in alternative.parts:
            if patterns := part.get("patternProperties"):
                rest = part.get("additionalProperties", True)
                notes.append(
                    format_constraint("further keys match" if rest is False else "further keys may match", [*patterns])
                )
                alternatives = [[*others, schema] for schema in (*patterns.values(), rest)]
        node = alternative.document.get_node(alternatives)
        self._optional_depth += 1
        written = self.write_node(node) if node.alternatives else {}
        self._optional_depth -= 1
        return written


def _has_type(option: Any, type_name: str) -> bool:
    return get_option_type(option) == type_name or (type_name == "number" and get_option_type(option) == "integer")


def _get_types_to_write(alternative: SchemaAlternative) -> list[str]:
    """Return the types to write. With `properties` and no `type` a number is valid too, but is never intended."""
    if alternative.types == TYPES:
        hinted = [
            type_name
            for type_name, hints in _TYPE_HINTS.items()
            if any(alternative.get_keyword_values(hint) for hint in hints)
        ]
        return hinted or ["any"]
    return [type_name for type_name in alternative.types if type_name != "integer" or "number" not in alternative.types]


def _make_union(branches: list[Schema]) -> Schema:
    flat = [inner for branch in branches for inner in (branch["anyOf"] if branch.keys() == {"anyOf"} else [branch])]
    distinct = list({encode_json(branch): branch for branch in flat}.values())
    if {} in distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _add_description(schema: Schema, parts: tuple[Schema, ...], notes: list[str]) -> Schema:
    texts = [part["description"] for part in parts if isinstance(part.get("description"), str)]
    texts += [schema.get("description", ""), f"({'; '.join(notes)})" if notes else ""]
    description = " ".join(dict.fromkeys(filter(None, texts)))
    if not description:
        return schema
    # Providers reject sibling keywords of $ref.
    return {**({"anyOf": [schema]} if "$ref" in schema else schema), "description": description}
