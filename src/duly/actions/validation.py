"""Validation issues, common to both validators, and the input checks for arguments that were not parsed from text."""

import math
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from typing import Any, Literal

from duly.core import Problem, Rejected
from duly.core.serialization import format_json

FieldPath = tuple[str | int, ...]
IssueType = Literal["missing", "unsupported", "invalid", "unexpected"]

MAX_PROBLEMS = 1000
MAX_NAME_LENGTH = 100
TYPE_PHRASES = frozendict(
    {
        "object": "an object",
        "array": "an array",
        "string": "a string",
        "integer": "an integer",
        "number": "a number",
        "boolean": "true or false",
        "null": "null",
    }
)

MAX_DEPTH = 200
MAX_DIGITS = 4300
# The size of arguments is the length of each string and key, plus VALUE_SIZE for each value.
MAX_SIZE = 16 * 2**20
VALUE_SIZE = 16
_LONG_INTEGER_BITS = 64  # the digits of a longer integer count towards the size
_MAX_INTEGER = 10**MAX_DIGITS
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_TYPES: frozendict[type, str] = frozendict(
    {
        str: "string",
        bool: "boolean",
        int: "integer",
        float: "number",
        Decimal: "number",
        dict: "object",
        list: "array",
        type(None): "null",
    }
)


@dataclass(frozen=True, slots=True)
class ValidationIssue:
    """One error at one `path`, independent of the validator that found it.

    Attributes:
        kind: The prefix of the error code.
        path: The keys and indexes that lead to the value.
        reason: What is wrong. It never quotes the value, which may be sensitive.
        expected: In place of `reason`, for a wrong type or option: the phrases that complete "must be".
        branch: The name of the union branch that the error refers to.
    """

    kind: IssueType
    path: FieldPath
    reason: str = ""
    expected: tuple[str, ...] = ()
    branch: str = ""

    @property
    def description(self) -> str:
        return self.reason or f"must be {join_phrases(self.expected)}"


TOO_MANY_ALTERNATIVES = ValidationIssue(
    "invalid", (), "does not fit the schema, and nests too many alternatives to say where; make it flatter"
)


def make_missing_issue(path: FieldPath) -> ValidationIssue:
    return ValidationIssue("missing", path, "is required")


def make_unexpected_issue(path: FieldPath, known: Sequence[str]) -> ValidationIssue:
    fields = f" (the fields are {join_phrases([f'`{name}`' for name in known], 'and')})" if known else ""
    return ValidationIssue("unexpected", path, f"is not a field here{fields}; leave it out")


def make_type_issue(path: FieldPath, types: Iterable[str]) -> ValidationIssue:
    return ValidationIssue("invalid", path, expected=tuple(TYPE_PHRASES[name] for name in types))


def make_enum_issue(path: FieldPath, options: Iterable[Any]) -> ValidationIssue:
    return ValidationIssue("unsupported", path, expected=tuple(format_json(option) for option in options))


def join_phrases(phrases: Sequence[str], conjunction: str = "or") -> str:
    """Join at most 50 `phrases` as an English list."""
    if len(phrases) > 50:
        phrases = [*phrases[:50], f"{len(phrases) - 50} more"]
    return f"{', '.join(phrases[:-1])} {conjunction} {phrases[-1]}" if len(phrases) > 1 else "".join(phrases)


def select_nearest_branch(
    path: FieldPath, branches: Sequence[tuple[str, list[ValidationIssue]]]
) -> list[ValidationIssue]:
    """Return the issues of the union branch that is closest to the value at `path`, given each branch's issues."""
    mismatches = [_find_type_mismatch(path, issues) for _, issues in branches]
    candidates = [branch for branch, mismatch in zip(branches, mismatches, strict=True) if mismatch is None]
    if not candidates:
        return [_merge_mismatches([mismatch for mismatch in mismatches if mismatch])]
    if len(candidates) == 1:
        return candidates[0][1]
    if tag := _find_unknown_tag(path, [issues for _, issues in candidates]):
        return [tag]
    name, issues = min(candidates, key=lambda branch: _compute_distance(path, branch[1]))
    return [replace(issue, branch=issue.branch or name) for issue in issues]


def _find_type_mismatch(path: FieldPath, issues: list[ValidationIssue]) -> ValidationIssue | None:
    """Return the issue that reports a wrong type or option for the value at `path` itself."""
    found = [issue for issue in issues if issue.expected and issue.path == path]
    return max(found, key=lambda issue: issue.kind == "unsupported", default=None)


def _merge_mismatches(mismatches: list[ValidationIssue]) -> ValidationIssue:
    expected = tuple(dict.fromkeys(phrase for issue in mismatches for phrase in issue.expected))
    only_options = all(issue.kind == "unsupported" or issue.expected == ("null",) for issue in mismatches)
    return ValidationIssue("unsupported" if only_options else "invalid", mismatches[0].path, expected=expected)


def _find_tag_mismatches(path: FieldPath, issues: list[ValidationIssue]) -> dict[FieldPath, ValidationIssue]:
    """Return the issues of discriminator fields, which have one allowed value in a branch."""
    return {
        issue.path: issue
        for issue in issues
        if issue.kind == "unsupported" and len(issue.expected) == 1 and issue.path[:-1] == path
    }


def _find_unknown_tag(path: FieldPath, branches: list[list[ValidationIssue]]) -> ValidationIssue | None:
    tags = [_find_tag_mismatches(path, issues) for issues in branches]
    shared = next((tag_path for tag_path in tags[0] if all(tag_path in others for others in tags)), None)
    return _merge_mismatches([found[shared] for found in tags]) if shared else None


def _compute_distance(path: FieldPath, issues: list[ValidationIssue]) -> tuple[int, int, int]:
    wrong_fields = sum(issue.kind in ("missing", "unexpected") and issue.path[:-1] == path for issue in issues)
    return len(_find_tag_mismatches(path, issues)), wrong_fields, len(issues)


def make_rejection(issues: Iterable[ValidationIssue]) -> Rejected:
    """Return a `schema` rejection with one problem for each path in `issues`."""
    issues_by_path: dict[FieldPath, list[ValidationIssue]] = {}
    for issue in issues:
        issues_by_path.setdefault(issue.path, []).append(issue)
    return Rejected(
        "schema", [_make_problem(path, found) for path, found in islice(issues_by_path.items(), MAX_PROBLEMS)]
    )


def _make_problem(path: FieldPath, issues: list[ValidationIssue]) -> Problem:
    if mismatch := _find_type_mismatch(path, issues):
        issues = [mismatch]
    steps = [step if isinstance(step, int) else truncate_name(step) for step in path]
    field = next((step for step in reversed(steps) if isinstance(step, str)), "arguments")
    dotted = ".".join(map(str, steps))
    text = ", and ".join(dict.fromkeys(issue.description for issue in issues)).rstrip(".")
    subject = f"`{dotted}`" if path else "The input"
    branch = f" The nearest of the allowed forms is {issues[0].branch}." if issues[0].branch else ""
    return Problem(f"{issues[0].kind}_{field}", f"{subject} {text}.{branch}", dotted)


def truncate_name(name: str) -> str:
    """Truncate a name that a model wrote, for use in a message."""
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:MAX_NAME_LENGTH]}..."


class NonJsonValueError(Exception):
    """A value cannot be represented in JSON. Each enclosing container prepends its key to `path`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: FieldPath = ()


class SizeLimitError(NonJsonValueError):
    """The value as a whole is larger than `MAX_SIZE`."""

    def __init__(self) -> None:
        super().__init__(f"exceeds the size limit of {MAX_SIZE:,} characters, where each value counts as {VALUE_SIZE}")


class Sanitizer:
    """Checks and copies one value that did not come from the parser, so that the caller's value is never modified.

    Args:
        typed: Whether Python objects are passed through for pydantic to validate.
    """

    def __init__(self, typed: bool = False) -> None:
        self.typed = typed
        self.has_python_objects = False
        self._size = 0

    def copy_arguments(self, arguments: object) -> dict[str, Any]:
        """Return a copy of a call's arguments. Raises `Rejected` if they are not JSON or exceed a limit."""
        if not isinstance(arguments, (dict, Mapping)):
            raise make_rejection([make_type_issue((), ["object"])])
        try:
            copy: dict[str, Any] = self.copy_value(arguments, MAX_DEPTH)
        except SizeLimitError as error:
            raise Rejected("schema", [Problem("too_large", f"The input {error.reason}. Send less at once.")]) from None
        except NonJsonValueError as error:
            path = error.path if len(error.path) < MAX_DEPTH else error.path[:1]
            raise make_rejection([ValidationIssue("invalid", path, error.reason)]) from None
        if self.has_python_objects and not all(isinstance(name, str) for name in copy):
            raise make_rejection([ValidationIssue("invalid", (), "must have strings for keys")])
        return copy

    def copy_value(self, value: Any, remaining_depth: int) -> Any:
        """Return a copy of `value`, which may nest `remaining_depth` levels. Raises `NonJsonValueError`."""
        value_type = type(value)
        if value_type is dict:
            return self._copy_object(value, remaining_depth)
        if value_type is list:
            return self._copy_array(value, remaining_depth)
        if value_type is str and self._size + len(value) <= MAX_SIZE and not _SURROGATE.search(value):
            self._size += len(value)
            return value
        if value is None or (
            value.bit_length() < _LONG_INTEGER_BITS
            if value_type is int
            else value_type is float and math.isfinite(value)
        ):
            return value
        return self._copy_uncommon(value, remaining_depth)

    def _copy_uncommon(self, value: Any, remaining_depth: int) -> Any:
        if isinstance(value, str):
            self._add_size(len(value))
            if not value.isascii() and _SURROGATE.search(value):
                raise NonJsonValueError("contains a lone surrogate, which is not a valid character")
        elif isinstance(value, int | float | Decimal):
            check_number(value)
            self._add_size(value.bit_length() // 3 if isinstance(value, int) else len(str(value)))
        elif isinstance(value, list):
            return self._copy_array(value, remaining_depth)
        elif isinstance(value, Mapping):
            return self._copy_object(value, remaining_depth)
        else:
            return self._copy_python_object(value, remaining_depth)
        return value

    def _copy_object(self, value: Mapping[Any, Any], remaining_depth: int) -> dict[Any, Any]:
        size = VALUE_SIZE * len(value)
        if remaining_depth <= 0 or size > MAX_SIZE:
            raise _make_container_error(remaining_depth)
        copy = {**value}
        for key, item in value.items():
            if type(key) is str and key.isascii():
                size += len(key)
            else:
                self._check_key(key, remaining_depth)
            # Common scalars are checked inline, because a call for each would dominate the time.
            item_type = type(item)
            if item_type is str and item.isascii():
                size += len(item)
            elif not (
                item.bit_length() < _LONG_INTEGER_BITS
                if item_type is int
                else item_type is float and math.isfinite(item)
            ):
                try:
                    copy[key] = self.copy_value(item, remaining_depth - 1)
                except NonJsonValueError as error:
                    error.path = (str(key), *error.path)
                    raise
        self._add_size(size)
        return copy

    def _add_size(self, size: int) -> None:
        self._size += size
        if self._size > MAX_SIZE:
            raise SizeLimitError

    def _check_key(self, key: object, remaining_depth: int) -> None:
        if not isinstance(key, str):
            if not self.typed:
                raise NonJsonValueError("must have strings for keys")
            self.has_python_objects = True
        self.copy_value(key, remaining_depth - 1)

    def _copy_array(self, value: Any, remaining_depth: int) -> list[Any]:
        size = VALUE_SIZE * len(value)
        if remaining_depth <= 0 or size > MAX_SIZE:
            raise _make_container_error(remaining_depth)
        copy = []
        try:
            for item in value:
                if type(item) is str and item.isascii():
                    size += len(item)
                    copy.append(item)
                else:
                    copy.append(self.copy_value(item, remaining_depth - 1))
        except NonJsonValueError as error:
            error.path = (len(copy), *error.path)
            raise
        self._add_size(size)
        return copy

    def _copy_python_object(self, value: object, remaining_depth: int) -> Any:
        if not self.typed and isinstance(value, tuple):
            return self._copy_array(value, remaining_depth)
        if not self.typed or isinstance(value, Iterator):  # validating an iterator would exhaust it
            raise NonJsonValueError("is not a JSON value")
        if isinstance(value, tuple | set | frozenset | deque):
            self._copy_array(value, remaining_depth)
        else:
            self._measure_object(value)
        self.has_python_objects = True
        return value

    def _measure_object(self, root: object) -> None:
        """Add the size of bytes, a pydantic model or a dataclass. Its content is left for pydantic to validate."""
        pending, visited = [root], set()
        while pending:
            value = pending.pop()
            if isinstance(value, str | bytes | bytearray):
                self._add_size(len(value))
            elif id(value) not in visited and (children := _get_children(value)):
                visited.add(id(value))  # an object may refer to itself
                self._add_size(VALUE_SIZE * len(children))
                pending += children
                pending += value if isinstance(value, dict) else ()


def _make_container_error(remaining_depth: int) -> NonJsonValueError:
    if remaining_depth <= 0:
        return NonJsonValueError(f"is nested more than {MAX_DEPTH} levels deep")
    return SizeLimitError()


def _get_children(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if hasattr(type(value), "__pydantic_fields__") and hasattr(value, "model_extra"):
        return [item for _, item in value]
    return [getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())]


def check_number(number: int | float | Decimal) -> None:
    """Raise `NonJsonValueError` if `number` is not finite, or is so long that arithmetic on it would stall."""
    if isinstance(number, int):
        too_long = abs(number) >= _MAX_INTEGER
    elif not (math.isfinite(number) if isinstance(number, float) else number.is_finite()):
        raise NonJsonValueError("must be a finite number")
    else:
        too_long = isinstance(number, Decimal) and max(abs(number.adjusted()), len(str(number))) >= MAX_DIGITS
    if too_long:
        raise NonJsonValueError(f"must have at most {MAX_DIGITS} digits")


def to_decimal(number: int | float | Decimal) -> Decimal:
    """Return a number as it was written: 0.1, and not the nearest binary fraction."""
    return Decimal(repr(number) if isinstance(number, float) else number)


def get_json_type(value: object) -> str:
    """Return the JSON Schema type of `value` from its Python type alone, so 3.0 is a "number"."""
    return _JSON_TYPES.get(type(value)) or next(
        (name for python_type, name in _JSON_TYPES.items() if isinstance(value, python_type)), "other"
    )


def is_json_member(value: object, options: Any) -> bool:
    """Return whether `value` equals one of `options` by JSON's rules, under which `true` is not 1."""
    return any(value == option and isinstance(value, bool) == isinstance(option, bool) for option in options)
