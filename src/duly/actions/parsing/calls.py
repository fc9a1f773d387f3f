"""Converts untyped argument text, Python call syntax and JSON envelopes to proposals."""

import re
from decimal import Decimal
from typing import Any

from duly.actions.parsing.common import ENVELOPE, NAME, ActionLookup, ParseError, make_proposal, resolve_action
from duly.actions.parsing.literals import BLANK, LiteralReader, encode_canonical, parse_literal, set_member
from duly.actions.types import Action
from duly.core import Proposal

_JSON_TYPES: frozendict[type, str] = frozendict(
    {
        str: "string",
        bool: "boolean",
        int: "number",
        float: "number",
        Decimal: "number",
        list: "array",
        dict: "object",
        type(None): "null",
    }
)
_ALL_TYPES = frozenset(_JSON_TYPES.values())
_LENIENT_ONLY = re.compile(r"[#/_]|\A[+.]|\.\Z")

PYTHON_CALL_START = re.compile(rf"\s*+({NAME})[(（]")
KEYWORD_ARGUMENT = re.compile(rf"\s*+({NAME})\s*+[=＝](?!=)")
_SPACED_OPENING = re.compile(rf"{BLANK}({NAME})[ \t]*+[(（]")
_NEXT_ON_LINE = re.compile(rf"[ \t]*+[,;，；][ \t]*+(?={NAME}[(（])")
_SPREAD = re.compile(r"\*\*(?=\{)")
_ESCAPED_UNDERSCORE = re.compile(r"(?<!\\)\\_")
_DIVISION = re.compile(r"[ \t]*+//")
NAME_KEYS = ("action", "tool", "function", "tool_name", "function_name", "func_name", "recipient_name", "name")
ARGUMENT_KEYS = (
    *("arguments", "parameters", "args", "params", "input"),
    *("action_input", "tool_input", "tool_args", "kwargs"),
)
_WRAPPER_KEYS = (
    *("tool_calls", "function_calls", "tool_uses", "calls", "actions"),
    *("tool_call", "function_call", "functionCall", "toolUse", "function", "tool", "action"),
)
_PLAIN_TEXT = re.compile(r"\s*+(?!null|None)\w")  # as opposed to truncated JSON
_METADATA_KEYS = frozenset(("id", "call_id", "type", "index", "thought", "thoughts", "reasoning"))


def convert_field_text(text: str, action: Action | None, field: str) -> Any:
    """Convert an argument that markup carries as untyped text, using the types that `action` declares for `field`."""
    return convert_text(text, get_field_types(action, field) if action else _ALL_TYPES)


def convert_text(text: str, types: frozenset[str]) -> Any:
    """Return the literal in `text` if its type is in `types`, or else `text` for the validator to check."""
    if types == {"string"}:
        return text
    try:
        value = parse_literal(text)
    except ParseError:
        if "string" not in types and text.lstrip().startswith(("{", "[")):
            raise
        return text
    if "string" not in types:
        return value
    # If a string is allowed too, only standard JSON syntax makes a number: "+4930" and "12 # blue" are strings.
    is_standard_json = isinstance(value, dict | list) or not _LENIENT_ONLY.search(text)
    return value if is_standard_json and _JSON_TYPES[type(value)] in types - {"string"} else text


def get_field_types(action: Action, field: str) -> frozenset[str]:
    """Return the JSON types that an argument may have, with integers counted as numbers."""
    return _collect_types(action.schema, field, action.schema, set())


def _collect_types(
    schema: Any, field: str | None, root: dict[str, Any], visited: set[tuple[int, str | None]]
) -> frozenset[str]:
    """Return the types that `schema` allows for its property `field`, or for itself if `field` is None."""
    if not isinstance(schema, dict) or (id(schema), field) in visited:
        return _ALL_TYPES
    visited = visited | {(id(schema), field)}
    types = (
        _get_declared_types(schema)
        if field is None
        else _collect_types(_get_property_schema(schema, field), None, root, visited)
    )
    for part in [_resolve_reference(schema.get("$ref"), root), *schema.get("allOf", ())]:
        types &= _collect_types(part, field, root, visited)
    for keyword in ("anyOf", "oneOf"):
        branches = [_collect_types(branch, field, root, visited) for branch in schema.get(keyword, ())]
        if field is not None:
            branches = [branch for branch in branches if branch != _ALL_TYPES]  # drop those that lack the field
        if branches:
            types &= frozenset().union(*branches)
    return types


def _get_declared_types(schema: dict[str, Any]) -> frozenset[str]:
    if "const" in schema or "enum" in schema:
        return frozenset(_JSON_TYPES.get(type(value), "string") for value in schema.get("enum", [schema.get("const")]))
    declared = schema.get("type", _ALL_TYPES)
    names = [declared] if isinstance(declared, str) else declared
    return frozenset("number" if name == "integer" else name for name in names if isinstance(name, str))


def _get_property_schema(schema: dict[str, Any], field: str) -> Any:
    return schema.get("properties", {}).get(field, schema.get("additionalProperties"))


def _resolve_reference(reference: Any, root: dict[str, Any]) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def read_python_call(reader: LiteralReader, find: ActionLookup) -> Proposal:
    """Read one call in Python syntax whose arguments are literals."""
    start = reader.offset
    name = reader.consume_required(_SPACED_OPENING, "a call such as name(argument=value)")[1]
    escaped = "\\_" in name
    if not resolve_action(name, find):
        name = name.removesuffix(".call").removeprefix("default_api.")  # Llama's built-in tools; Gemma's and Gemini's
    positional: list[Any] = []
    arguments: dict[str, Any] = {}
    has_item = reader.has_first_item(")）")
    while has_item:
        if keyword := reader.consume_if_match(KEYWORD_ARGUMENT):
            escaped |= "\\_" in keyword[1]
            set_member(arguments, keyword[1], reader.read_value(python=True))
        elif reader.consume_if_match(_SPREAD):
            for key, value in reader.read_value(python=True).items():
                set_member(arguments, key, value)
        elif arguments:
            raise reader.make_unexpected_error("argument=value")
        else:
            positional.append(reader.read_value(python=True))
        if _DIVISION.match(reader.text, reader.offset):
            raise ParseError("In Python, // divides. Write each value out as a literal, with no expression.")
        has_item = reader.has_next_item(")）")
    if escaped:  # a model that escapes its names for Markdown does the same to its strings
        return read_python_call(LiteralReader(_ESCAPED_UNDERSCORE.sub("_", reader.text[start : reader.offset])), find)
    return make_proposal(name, _bind_arguments(name, positional, arguments, find) if positional else arguments, find)


def read_python_line(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    """Read the calls on one line, separated by commas or semicolons."""
    calls = [read_python_call(reader, find)]
    while reader.consume_if_match(_NEXT_ON_LINE):
        calls.append(read_python_call(reader, find))
    return calls


def read_python_list(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    """Read calls from after an opening square bracket to its closing bracket."""
    calls = [read_python_call(reader, find)]
    while reader.has_next_item("]］"):
        calls.append(read_python_call(reader, find))
    return calls


def parse_quoted_calls(text: str, find: ActionLookup) -> list[Proposal]:
    """Parse a string item of a list that consists entirely of calls."""
    reader = LiteralReader(text)
    try:
        calls = read_python_line(reader, find)
        if reader.peek_character():
            raise reader.make_unexpected_error("the end of the quoted call")
    except ParseError as error:
        error.offset = None
        raise
    return calls


def _bind_arguments(name: str, positional: list[Any], keywords: dict[str, Any], find: ActionLookup) -> dict[str, Any]:
    """Assign positional arguments to the action's fields, in schema order."""
    action = resolve_action(name, find)
    fields = action.fields if action else tuple(f"argument_{n}" for n in range(1, len(positional) + 1))
    first = positional[0]
    if len(positional) == 1 and not keywords and isinstance(first, dict) and _is_arguments_object(first, name, find):
        return first
    if len(positional) > len(fields):
        raise ParseError(f"{name} takes {len(fields)} arguments, not {len(positional)}. Give each one by its name.")
    arguments = dict(zip(fields, positional, strict=False))
    for key, value in keywords.items():
        set_member(arguments, key, value)
    return arguments


def _is_arguments_object(value: dict[str, Any], name: str, find: ActionLookup) -> bool:
    """Return whether the object in `name({...})` is all of the arguments, and not only the first."""
    action = resolve_action(name, find)
    if not action or not action.fields or "object" not in get_field_types(action, action.fields[0]):
        return True
    if value.keys() & set(action.fields):
        raise ParseError(f"The object could be all of {name}'s arguments or only the first. Give each one by its name.")
    return False


def extract_calls(value: Any, find: ActionLookup) -> list[Proposal]:
    """Return the calls that a JSON value represents, or none if it is data. Raises `ParseError`."""
    if isinstance(value, dict):
        return _extract_from_object(value, find)
    return _extract_from_list(value, find) if isinstance(value, list) else []


def decode_arguments(value: Any) -> dict[str, Any]:
    """Return the arguments from an object, from the JSON text of one, or from an empty value."""
    for _ in range(2):  # some servers encode the text a second time
        if isinstance(value, str) and not _PLAIN_TEXT.match(value):
            value = parse_literal(value) if value.strip() else None
    if value is None or value == []:
        return {}
    if not isinstance(value, dict):
        raise ParseError('The arguments must be one JSON object, such as {"name": "value"}.')
    return value


def _extract_from_list(items: list[Any], find: ActionLookup) -> list[Proposal]:
    match items:
        case [str(name), dict(arguments)] if resolve_action(name, find):
            return [make_proposal(name, arguments, find)]
    found = [_extract_from_string(item, find) if isinstance(item, str) else extract_calls(item, find) for item in items]
    if any(found) and not all(found):
        raise ParseError(f"Item {found.index([]) + 1} of the list of calls is not a call. Write each as {ENVELOPE}.")
    return [call for calls in found for call in calls]


def _extract_from_string(text: str, find: ActionLookup) -> list[Proposal]:
    opening = PYTHON_CALL_START.match(text)
    is_call = opening and (resolve_action(opening[1], find) or KEYWORD_ARGUMENT.match(text, opening.end()))
    return parse_quoted_calls(text, find) if is_call else []


def _extract_from_object(members: dict[str, Any], find: ActionLookup) -> list[Proposal]:
    names = [key for key in NAME_KEYS if isinstance(members.get(key), str)]
    if names:
        names.sort(
            key=lambda key: not resolve_action(members[key], find)
        )  # "function" may be one of the action's own fields
        return _extract_named_call(members, names, find)
    wrapped = [calls for key in _WRAPPER_KEYS if key in members and (calls := extract_calls(members[key], find))]
    if len(wrapped) > 1:
        raise ParseError("The object has calls under two keys. Send one list of calls.", "ambiguous_calls")
    if wrapped:
        if any(key in members for key in ARGUMENT_KEYS):
            return _attach_sibling_arguments(wrapped[0], members)
        return wrapped[0]
    if len(members) == 1:
        ((name, arguments),) = members.items()
        if isinstance(arguments, dict) and resolve_action(name, find):
            return [make_proposal(name, arguments, find)]
    if "arguments" in members or "action_input" in members:
        raise ParseError(f"The call does not name its action in a string. Write it as {ENVELOPE}.")
    return []


def _attach_sibling_arguments(calls: list[Proposal], members: dict[str, Any]) -> list[Proposal]:
    """Handle the layout `{"function": {"name": ...}, "arguments": ...}`."""
    if len(calls) > 1 or calls[0].arguments:
        raise ParseError(f"Arguments are given both inside the call and beside it. Write it as {ENVELOPE}.")
    return [Proposal(calls[0].action, _get_envelope_arguments(members))]


def _extract_named_call(members: dict[str, Any], names: list[str], find: ActionLookup) -> list[Proposal]:
    name = members[names[0]]
    action = resolve_action(name, find)
    fields = set(action.fields) if action else set()
    others = {key: value for key, value in members.items() if key != names[0]}
    if _is_definition(members):
        return []
    # {"name": "search", "input": "cats"} gives the field `input`, but {"input": {...}} is always the envelope's.
    if others and others.keys() <= fields and not any(_may_be_arguments(others.get(key)) for key in ARGUMENT_KEYS):
        return [make_proposal(name, others, find)]
    enveloped = any(key in members for key in ARGUMENT_KEYS)
    if not action and not enveloped and names[0] == "name" and others.keys() - _METADATA_KEYS:
        return []  # a record, such as {"name": "Ada", "age": 36}
    if any(members[key] != name for key in names):
        raise ParseError(f"The call names two actions, under {' and '.join(names)}. Name one.", "ambiguous_calls")
    # A key is ignored only if it cannot be an argument or a further call.
    extra_keys = others.keys() - {*names, *ARGUMENT_KEYS}
    arguments = _get_envelope_arguments(members)
    misplaced = (
        (extra_keys & fields) - (_METADATA_KEYS & arguments.keys())
        if enveloped
        else extra_keys - (_METADATA_KEYS - fields)
    )
    if misplaced and action:
        raise ParseError(f"{min(misplaced)[:80]!r} is outside the arguments. Write the call as {ENVELOPE}.")
    if any(extract_calls(members[key], find) for key in extra_keys if key in _WRAPPER_KEYS):
        raise ParseError("One call contains another. Send them as a list of calls.", "ambiguous_calls")
    return [make_proposal(name, arguments, find)]


def _get_envelope_arguments(members: dict[str, Any]) -> dict[str, Any]:
    candidates = [decode_arguments(members[key]) for key in ARGUMENT_KEYS if key in members]
    if len(candidates) > 1 and len(set(map(encode_canonical, candidates))) > 1:
        raise ParseError("The arguments are given twice with different values. Give them once.", "duplicate_key")
    return candidates[0] if candidates else {}


def _may_be_arguments(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip()[:1] in ("", "{"))


def _is_definition(members: dict[str, Any]) -> bool:
    """Return whether `members` is a tool definition that the model repeated from the prompt."""
    schema = members.get("parameters", members.get("input_schema"))
    return "description" in members and isinstance(schema, dict) and (not schema or "properties" in schema)
