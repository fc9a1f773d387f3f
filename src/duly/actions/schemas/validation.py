"""Lossless coercion to a schema's declared types, and conversion of the validator's errors to issues."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

lazy from jsonschema_rs import ValidationError, ValidationErrorKind, Validator

from duly.actions.schemas.nodes import SchemaNode
from duly.actions.validation import (
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_PROBLEMS,
    TOO_MANY_ALTERNATIVES,
    FieldPath,
    NonJsonValueError,
    Sanitizer,
    ValidationIssue,
    check_number,
    get_json_type,
    join_phrases,
    make_enum_issue,
    make_missing_issue,
    make_type_issue,
    make_unexpected_issue,
    select_nearest_branch,
    to_decimal,
)
from duly.core.serialization import parse_json_float

NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")


class Coercer:
    """Copies a value and applies lossless conversions to the declared types. `changed` records whether it did."""

    def __init__(self) -> None:
        self.changed = False

    def coerce_value(self, value: Any, node: SchemaNode, remaining_depth: int = MAX_DEPTH) -> Any:
        """Return a coerced copy of `value`. A value that `node` accepts is never changed."""
        type_name = get_json_type(value)
        if type_name not in node.unrestricted_types and not node.accepts_value(value):
            value = self.convert_value(value, node, remaining_depth)
            type_name = get_json_type(value)
        if type_name == "object":
            return self._coerce_object(value, self._select_branches(value, node), remaining_depth - 1)
        if type_name == "array":
            return self._coerce_array(value, node, remaining_depth - 1)
        return value

    def _coerce_array(self, value: list[Any], node: SchemaNode, remaining_depth: int) -> list[Any]:
        if node.prefix_length:
            return [self.coerce_value(item, node.get_child(index), remaining_depth) for index, item in enumerate(value)]
        child = node.get_child(0)
        return [
            item if type(item) in child.scalar_types else self.coerce_value(item, child, remaining_depth)
            for item in value
        ]

    def convert_value(self, value: Any, node: SchemaNode, remaining_depth: int) -> Any:
        for candidate in iter_conversions(value, remaining_depth):
            if node.accepts_value(candidate):
                self.changed = True
                return candidate
        return value

    def _coerce_object(self, value: dict[Any, Any], node: SchemaNode, remaining_depth: int) -> dict[Any, Any]:
        coerced = {}
        for name, item in value.items():
            child = node.get_child(str(name))
            if type(item) in child.scalar_types:
                coerced[name] = item
            elif item is None and name in node.field_indexes and _means_absent(name, node):
                self.changed = True
            else:
                coerced[name] = self.coerce_value(item, child, remaining_depth)
        return coerced

    def _select_branches(self, value: dict[Any, Any], node: SchemaNode) -> SchemaNode:
        """Return the branches of a union that are closest to an object, judged by its direct fields."""
        if len(node.object_nodes) < 2:
            return node
        distances = [self.compute_distance(value, branch) for branch in node.object_nodes]
        min_distance = min(distances)
        closest = [
            branch for branch, distance in zip(node.object_nodes, distances, strict=True) if distance == min_distance
        ]
        return closest[0] if len(closest) == 1 else SchemaNode(node.document, tuple(b.alternatives[0] for b in closest))

    def compute_distance(self, value: dict[Any, Any], branch: SchemaNode) -> tuple[int, ...]:
        alternative = branch.alternatives[0]
        present = [name for name, item in value.items() if item is not None]
        unexpected_count = sum(name not in branch.field_indexes for name in present) if alternative.is_closed else 0
        return count_tag_mismatches(value, branch), unexpected_count + sum(
            name not in value for name in alternative.required
        )


def count_tag_mismatches(value: dict[Any, Any], branch: SchemaNode) -> int:
    """Count the enum or const fields of `branch` whose value is not an option, even after conversion."""
    fields = ((branch.get_child(name), value[name]) for name in branch.field_names if value.get(name) is not None)
    return sum(
        not child.accepts_value(item) and not any(map(child.accepts_value, iter_conversions(item, 0)))
        for child, item in fields
        if not child.unrestricted_types
    )


def _means_absent(name: str, node: SchemaNode) -> bool:
    return not node.get_child(name).accepts_value(None) and any(
        name not in alternative.required for alternative in node.alternatives
    )


def iter_conversions(value: Any, remaining_depth: int) -> Iterator[Any]:
    """Yield the lossless conversions of `value`: the JSON in a string, and a whole number as an integer."""
    if isinstance(value, str):
        try:
            value = _decode_text(value, remaining_depth)
        except ValueError, RecursionError, ArithmeticError, NonJsonValueError:
            return
        yield value
    if isinstance(value, float | Decimal) and to_decimal(value) == to_decimal(value).to_integral_value():
        yield int(to_decimal(value))


def _decode_text(text: str, remaining_depth: int) -> Any:
    if text in ("true", "false"):
        return text == "true"
    if len(text) <= MAX_DIGITS and (match := NUMBER.fullmatch(text)):
        number = parse_json_float(text) if any(match.groups()) else int(text)
        check_number(number)
        return number
    if text.lstrip().startswith(("[", "{")):
        return Sanitizer().copy_value(
            json.loads(text, parse_float=parse_json_float, object_pairs_hook=_build_unique_dict), remaining_depth
        )
    raise ValueError("plain text")


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is given twice")
    return fields


def compute_max_attempts(arguments: Any) -> int:
    """Return the limit on union branch attempts, which in a recursive schema can double at each level.

    The limit is proportional to the input, and is enough for any union that is not recursive.
    """
    values = [arguments]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return 1000 + 100 * len(values)


def exceeds_max_attempts(arguments: Any, root: SchemaNode) -> bool:
    """Return whether visiting every branch, as collecting all errors does, would exceed the limit."""
    cache: dict[tuple[int, int], int] = {}

    def count_attempts(value: Any, node: SchemaNode) -> int:
        if not isinstance(value, dict | list):
            return 0
        key = (id(value), id(node))
        if key not in cache:
            total = 0
            for branch in node.object_nodes if isinstance(value, dict) else [node]:
                total += 1
                for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                    total += count_attempts(item, branch.get_child(step)) if isinstance(item, dict | list) else 0
            cache[key] = total
        return cache[key]

    return count_attempts(arguments, root) > compute_max_attempts(arguments)


def collect_issues(validator: Validator, arguments: Any, root: SchemaNode) -> list[ValidationIssue]:
    """Return the validator's errors for `arguments` as issues, in the order of the fields."""
    if exceeds_max_attempts(arguments, root):
        return [TOO_MANY_ALTERNATIVES]
    try:
        issues = _ErrorConverter(arguments, root).convert_errors(islice(validator.iter_errors(arguments), MAX_PROBLEMS))
    except RecursionError:
        return [TOO_MANY_ALTERNATIVES]
    return sorted(issues, key=lambda issue: list(_iter_sort_key(issue, root)))


def _iter_sort_key(issue: ValidationIssue, node: SchemaNode) -> Iterator[tuple[int, str]]:
    for depth, step in enumerate(issue.path, 1):
        # In a union, an unexpected field may be one that another branch declares.
        known = step in node.field_indexes and not (issue.kind == "unexpected" and depth == len(issue.path))
        yield (
            (step, "")
            if isinstance(step, int)
            else (node.field_indexes[step] if known else len(node.field_indexes), step)
        )
        node = node.get_child(step)


class _ErrorConverter:
    def __init__(self, arguments: Any, root: SchemaNode) -> None:
        self.arguments = arguments
        self.root = root

    def convert_errors(self, errors: Iterable[ValidationError]) -> list[ValidationIssue]:
        return [issue for error in errors for issue in self._convert_error(error)]

    def _convert_error(self, error: ValidationError) -> list[ValidationIssue]:
        path, node = self._resolve_path(error.instance_path)
        match error.kind:
            case ValidationErrorKind.Required(name):
                return [make_missing_issue((*path, name))]
            case ValidationErrorKind.AdditionalProperties(names) | ValidationErrorKind.UnevaluatedProperties(names):
                known = [name for name in node.field_names if name not in names]
                return [make_unexpected_issue((*path, name), known) for name in names]
            case ValidationErrorKind.PropertyNames(inner):
                return [
                    ValidationIssue(
                        "unexpected", (*path, str(inner.instance)), f"is not an allowed key: {inner.message}"
                    )
                ]
            case ValidationErrorKind.FalseSchema() if path and isinstance(path[-1], str) and not node.alternatives:
                return [make_unexpected_issue(path, ())]
            case ValidationErrorKind.AnyOf(branches) | ValidationErrorKind.OneOfNotValid(branches):
                names = self._get_branch_names(node, error.kind.name, len(branches))
                return select_nearest_branch(
                    path, [(name, self.convert_errors(found)) for name, found in zip(names, branches, strict=True)]
                )
            case _:
                return [_convert_value_error(error, path)]

    def _resolve_path(self, steps: Iterable[str | int]) -> tuple[FieldPath, SchemaNode]:
        # The validator reports a key such as "7" as an index.
        path: list[str | int] = []
        value, node = self.arguments, self.root
        for step in steps:
            path.append(int(step) if isinstance(value, list) else str(step))
            value = value[int(step)] if isinstance(value, list) else value.get(path[-1], {})
            node = node.get_child(path[-1])
        return tuple(path), node

    def _get_branch_names(self, node: SchemaNode, keyword: str, count: int) -> list[str]:
        unions = (
            union
            for alternative in node.alternatives
            for union in alternative.get_keyword_values(keyword)
            if len(union) == count
        )
        return [_get_branch_name(branch, number) for number, branch in enumerate(next(unions, [True] * count), 1)]


def _get_branch_name(branch: Any, number: int) -> str:
    if isinstance(branch, dict):
        if name := branch.get("title") or branch.get("$ref", "").rpartition("/")[2].lstrip("#"):
            return f"`{name}`"
        if fields := branch.get("properties") or branch.get("required"):
            return f"number {number}, with {join_phrases([f'`{field}`' for field in fields], 'and')}"
    return f"number {number}"


def _convert_value_error(error: ValidationError, path: FieldPath) -> ValidationIssue:
    match error.kind:
        case ValidationErrorKind.Type(types):
            return make_type_issue(path, types)
        case ValidationErrorKind.Enum(options) if options:
            return make_enum_issue(path, options)
        case ValidationErrorKind.Constant(option):
            return make_enum_issue(path, [option])
        case ValidationErrorKind.OneOfMultipleValid():
            return ValidationIssue("invalid", path, "fits more than one of the allowed forms, and must fit exactly one")
        case _ if error.message.startswith("it "):  # "it" is the mask for the value
            return ValidationIssue("invalid", path, error.message.removeprefix("it "))
        case _:
            return ValidationIssue("invalid", path, f"is not valid: {error.message}")
