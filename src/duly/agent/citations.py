"""Citations: the output action that asks for a passage for each value, and the check of those passages."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any
from unicodedata import decimal

import msgspec

from duly.actions import OutputAction
from duly.actions.output import WRAPPER_FIELD
from duly.actions.schemas.nodes import SchemaNode, resolve_schema, wrap_schema
from duly.actions.types import Action
from duly.actions.validation import MAX_PROBLEMS, truncate_name
from duly.agent.action_sets import CACHE_SIZE, ActionSet
from duly.agent.passages import PassageFinder, normalize_passage
from duly.core import Problem, Rejected
from duly.core.serialization import JsonPath, decode_json, encode_json
from duly.documents import Document

CITATIONS_FIELD = "citations"
CITATIONS_SCHEMA = frozendict(
    type="array",
    description=(
        "One entry for each string, number and boolean in `value`, at every depth. `path` is its keys and indexes "
        "within `value`, joined by dots, such as items.0.price. `quote` is the short passage that states it, copied "
        "exactly from the source."
    ),
    items={
        "type": "object",
        "properties": {"path": {"type": "string"}, "quote": {"type": "string"}},
        "required": ["path", "quote"],
        "additionalProperties": False,
    },
)
MAX_DIGIT_GROUPS = 8  # in one number, as the three of 1,299.50


class Citation(msgspec.Struct, frozen=True):
    """The passage of the source that supports one value.

    Attributes:
        text: The passage as the source has it, which is `text[start:end]` of the source string or `Document`.
        start: The offset of its first character.
        end: The offset after its last character.
        page: In a PDF, the page on which it starts, from 1.
        attachment: In an e-mail, the name of the attachment that contains it.
        part: In a source with several texts and files, the index of the one that contains it.
    """

    text: str
    start: int
    end: int
    page: int | None = None
    attachment: str | None = None
    part: int = 0


class CitedValue(msgspec.Struct, frozen=True):
    """A valid `value`, its JSON form as the model `given` it, and the model's unchecked `quotes` by path."""

    value: Any
    given: Any
    quotes: dict[str, list[str]]


class CitedOutputAction(OutputAction):
    """An output action whose arguments are the `value` of `action` and its `citations`."""

    def __init__(self, action: OutputAction, is_typed: bool) -> None:
        Action.__init__(self, action.name, action.description)
        self._action, self._is_typed, self.is_wrapped = action, is_typed, True
        # The root of a recursive type shares objects with its definition, whose references would be rebased twice.
        schema = decode_json(encode_json(action.schema))
        schema = schema if action.is_wrapped else wrap_schema(schema, WRAPPER_FIELD)
        self._schema = schema | {
            "properties": schema["properties"] | {CITATIONS_FIELD: dict(CITATIONS_SCHEMA)},
            "required": [WRAPPER_FIELD, CITATIONS_FIELD],
        }
        self._value_node = resolve_schema(self._schema).get_child(WRAPPER_FIELD)
        envelope = {WRAPPER_FIELD: {}, CITATIONS_FIELD: dict(CITATIONS_SCHEMA)}
        self._validate = OutputAction(action.name, {"properties": envelope, "required": [WRAPPER_FIELD]})._validate

    def _extract_answer(self, arguments: dict[str, Any], context: Any) -> CitedValue:
        arguments = self._validate(arguments, True, context)[1]
        given = arguments[WRAPPER_FIELD]
        inner_arguments = {WRAPPER_FIELD: given} if self._action.is_wrapped else given
        if not isinstance(inner_arguments, dict):
            raise Rejected("schema", [Problem("invalid_value", "`value` must be an object.", WRAPPER_FIELD)])
        value = self._action.extract_value(inner_arguments, context=context)
        quotes: dict[str, list[str]] = {}
        for entry in arguments.get(CITATIONS_FIELD) or ():
            quotes.setdefault(_normalize_path(entry["path"]), []).append(entry["quote"])
        return CitedValue(value, given, quotes)

    def check_citations(self, cited: CitedValue, finder: PassageFinder, parts: Sequence[object]) -> dict[str, Citation]:
        """Return the citation of each value by its path, or raise `Rejected`. `finder` has the texts of `parts`."""
        citations, problems = {}, []
        for steps, value, node in self._iterate_values(cited.given, self._value_node, ()):
            path = ".".join(map(str, steps))
            key = _normalize_path(path)
            quotes = cited.quotes.get(key) or cited.quotes.get(f"{WRAPPER_FIELD}.{key}".rstrip("."), [])
            reason = "has no entry in `citations`"
            for quote in quotes:
                if (location := finder.find_passage(quote)) is None:
                    reason = "cites words that do not occur in the source"
                elif node.unrestricted_types - {"null"} and _contradicts_value(quote, value, finder):
                    reason = "cites a passage that does not state it"
                else:
                    citations[path] = _build_citation(parts, *location)
                    break
            else:
                subject = truncate_name(path or WRAPPER_FIELD)
                advice = "Copy the passage that states it exactly, or correct the value."
                problems.append(Problem("uncited", f"`{subject}` {reason}. {advice}", path))
                if len(problems) == MAX_PROBLEMS:
                    break
        if problems:
            raise Rejected("schema", problems)
        return citations

    def _iterate_values(
        self, value: Any, node: SchemaNode, path: JsonPath
    ) -> Iterator[tuple[JsonPath, Any, SchemaNode]]:
        """Yield each scalar that needs a citation: not null, not empty, and not in a field that the type drops."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._iterate_values(item, node.get_child(index), (*path, index))
        elif isinstance(value, dict):
            keeps_all_fields = not (self._is_typed and node.field_names) or any(
                part.get("additionalProperties") for alternative in node.alternatives for part in alternative.parts
            )
            for key, item in value.items():
                if keeps_all_fields or key in node.field_indexes:
                    yield from self._iterate_values(item, node.get_child(key), (*path, key))
        elif value is not None and value != "":
            yield path, value, node


@lru_cache(maxsize=CACHE_SIZE)
def get_cited_actions(action: OutputAction, is_typed: bool) -> ActionSet:
    """Return the action set whose only action is `action` with citations. `is_typed` is false for a JSON Schema."""
    return ActionSet([(CitedOutputAction(action, is_typed), "output")])


def _normalize_path(path: str) -> str:
    """Convert `$.items[0].price` and `/items/0/price` to `items.0.price`."""
    return ".".join(re.findall(r"[^./\[\]]+", path.removeprefix("$")))


def _contradicts_value(quote: str, value: Any, finder: PassageFinder) -> bool:
    """Return whether `quote` has numbers but not `value`, or lacks a string that the source has near it."""
    if isinstance(value, str):
        is_in_quote = normalize_passage(value).casefold() in normalize_passage(quote).casefold()
        return not is_in_quote and finder.is_nearby(value)
    if isinstance(value, bool):
        return False
    # Only significant digits are compared, so that any notation matches: 1.299,50 for 1299.5, and 15% for 0.15.
    expected = "".join(map(str, Decimal(str(value)).as_tuple().digits)).strip("0")
    groups = ["".join(str(decimal(digit)) for digit in group) for group in re.findall(r"\d+", quote)]
    return bool(groups and expected) and not any(
        "".join(groups[start : start + count]).strip("0") == expected
        for start in range(len(groups))
        for count in range(1, MAX_DIGIT_GROUPS + 1)
    )


def _build_citation(parts: Sequence[object], index: int, start: int, end: int) -> Citation:
    if isinstance(part := parts[index], Document):
        section = part.find_section(start)
        return Citation(part.text[start:end], start, end, section.page, section.attachment, index)
    return Citation(str(part)[start:end], start, end, part=index)
