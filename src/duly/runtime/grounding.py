"""Grounding: the check that a call's values came from the user or from a trusted result, and not from the model."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from duly.core import Problem, Rejected
from duly.core.results import serialize_result
from duly.core.serialization import MASK, JsonPath, Mask
from duly.ledger import LedgerUnavailable, Transaction
from duly.ledger.operations import NoSuchOperation, Operation, get_operation
from duly.runtime.calls import Call, Caller
from duly.runtime.environment import Environment
from duly.runtime.fingerprints import compute_digest
from duly.runtime.requirements import CONFIRMATION_REQUIRED
from duly.runtime.sources import (
    ALREADY_CHECKED,
    STRING_SEPARATOR,
    ParsedResult,
    Scalar,
    SourceIndex,
    compute_confirmed_keys,
    list_scalars,
)
from duly.runtime.tokens import Occurrence, compute_key, fold_case, iter_urls, list_addresses
from duly.tools import Tool

MAX_ERRORS = 10
MAX_CONFIRMATION_KEYS = 100
MAX_QUOTED_LENGTH = 200
EXCERPT_MARGIN = 100


class CheckedValue(NamedTuple):
    """A value that must be grounded. If the whole `argument` that it was taken from is grounded, so is the value."""

    path: JsonPath
    value: Scalar
    argument: Scalar
    level: str | None  # "any" or "user" if the tool declares it, and None for an address that is checked by default


class HeldValues(NamedTuple):
    """Why a write needs its requester's confirmation, and the lookup keys by which its request finds that again."""

    errors: Sequence[Problem] = ()
    lookup_keys: Sequence[str] = ()


def has_checked_values(tool: Tool[..., Any]) -> bool:
    return bool(tool.options.grounded) or (tool.writes and tool.options.grounded is not False)


async def check_values(env: Environment, call: Call) -> HeldValues:
    """Return the values that make a write wait. The tool must satisfy `has_checked_values`.

    Raises:
        Rejected: A declared value occurs nowhere, or a read has a value that is not grounded.
    """
    options, conversation = call.tool.options, call.caller.conversation
    if not (options.grounded or conversation) or conversation is ALREADY_CHECKED:
        return HeldValues()
    if not (values := list(_iter_checked_values(call))):
        return HeldValues()
    if conversation is None:
        index, unseen_values = SourceIndex(env.registry.find_by_name), "unverifiable"
    else:
        principal = call.caller.principal
        index = conversation.get_index(env.registry.index_cache, (principal.tenant, principal.id))
        unseen_values = conversation.unseen_values
        if conversation.load_older_sources:
            with index.lock:
                values = [value for value in values if not _is_grounded(index, value)]
            if values:
                await conversation.load_older_sources()
    if not (options.grounded or index.has_result):
        unseen_values = "allow"
    with index.lock:
        values = [value for value in values if not _is_grounded(index, value)]
        constants = set(_iter_schema_constants(call.tool.action.schema)) if values else set()
        values = [value for value in values if value.level or value.value not in constants]
        failures = [(value, index.find_occurrence(compute_key(value.value))) for value in values]
    failures = [(value, found) for value, found in failures if found or _must_be_seen(call, value, unseen_values)]
    if failures and env.registry.has_writes:
        with suppress(LedgerUnavailable):
            confirmed = await _load_confirmed_keys(env, call.caller, index, [value for value, _ in failures])
            failures = [(value, found) for value, found in failures if compute_key(value.value) not in confirmed]
    invented = [(value, None) for value, found in failures if value.level and not found and unseen_values == "reject"]
    errors = _describe_failures(call, index, invented or failures, bool(invented), unseen_values == "reject")
    if invented or (errors and not call.tool.writes):
        raise Rejected("rules", errors)
    return HeldValues(errors, _compute_lookup_keys(call.caller, [value for value, _ in failures]))


def _is_grounded(index: SourceIndex, value: CheckedValue) -> bool:
    return any(index.is_grounded(compute_key(each), value.level == "user") for each in {value.value, value.argument})


def _must_be_seen(call: Call, value: CheckedValue, unseen_values: str) -> bool:
    """Return whether `value` stops the call even if it occurs in no source."""
    match unseen_values:
        case "unverifiable":
            return value.level is not None
        case "confirm":
            return value.level is not None and call.tool.writes
    return unseen_values == "reject"


def read_messages(call: Call, operation: Operation | None) -> list[dict[str, Any]]:
    """Return `ctx.messages`: the caller's conversation, or the one that a waiting operation has kept."""
    if operation and operation.state != "new" and operation.messages:
        return list(operation.messages)
    return call.caller.conversation.read_messages() if call.caller.conversation else []


def get_messages_to_store(call: Call) -> tuple[dict[str, Any], ...]:
    """Return the conversation if a hook has read it, since that hook runs again after the write has waited."""
    conversation = call.caller.conversation
    return (
        tuple(serialize_result(conversation.list_messages())) if conversation and conversation.has_read_messages else ()
    )


# The values to check


def _iter_checked_values(call: Call) -> Iterator[CheckedValue]:
    tool = call.tool
    levels = {tuple(path.split(".")): level for path, level in (tool.options.grounded or {}).items()}
    prefixes = {path[:end] for path in levels for end in range(2, len(path) + 1)}
    has_exact_names = call.proposed.keys() <= call.arguments.keys()
    for name, argument in tool.action.dump_arguments(call.arguments).items():
        proposed = call.proposed.get(name)
        if proposed is None and has_exact_names:  # a default is the developer's value
            continue
        for path, scalar, is_key in _iter_scalars(argument, (name,)):
            names = _resolve_field_names(call.arguments.get(name), argument, path, prefixes) if prefixes else (name,)
            level = None if is_key else _get_level(levels, names)
            if level and str(scalar).strip():
                # A validator may have normalised the value, as one does a date or a URL.
                spelling = proposed if len(path) == 1 and isinstance(proposed, str) and proposed.strip() else scalar
                addresses = list_addresses(scalar) if isinstance(scalar, str) else []
                is_mailbox_list = bool(addresses) and addresses != [scalar]
                yield from (CheckedValue(path, each, spelling, level) for each in addresses if is_mailbox_list)
                if not is_mailbox_list:
                    yield CheckedValue(path, scalar, spelling, level)
            elif isinstance(scalar, str):
                addresses = list_addresses(scalar) if tool.writes else []
                for address in addresses or (iter_urls(scalar) if levels else ()):
                    yield CheckedValue(path, address, scalar if addresses else address, None)


def _iter_scalars(value: Any, path: JsonPath) -> Iterator[tuple[JsonPath, Scalar, bool]]:
    """Yield the path of each string and number in `value`, that scalar, and whether it is a key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield path, key, True
            yield from _iter_scalars(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _iter_scalars(item, (*path, index))
    elif isinstance(value, str | int | float | Decimal) and not isinstance(value, bool):
        yield path, value, False


def _resolve_field_names(value: Any, dumped: Any, path: JsonPath, prefixes: Set[tuple[str, ...]]) -> tuple[str, ...]:
    """Return `path`, which leads through the JSON form `dumped` of the argument `value`, as `grounded` spells it.

    A declared path has Python's field names, where JSON has aliases and indexes. It may omit the `root` of a root model
    and the key in a mapping of records, so these count only if they are in `prefixes`, the declared paths' prefixes.
    """
    names: tuple[str, ...] = (str(path[0]),)
    for part in (*path[1:], None):
        while getattr(value, "__pydantic_root_model__", False):
            names, value = (*names, "root") if (*names, "root") in prefixes else names, value.root
        if part is None:
            break
        if name := _find_field_name(value, dumped, part):
            names, value = (*names, name), getattr(value, name, None)
        elif isinstance(part, str):
            value = _get_mapping_value(value, part)
            is_record = is_dataclass(value) or hasattr(value, "__pydantic_fields__") or hasattr(value, "_fields")
            names = (*names, part) if not is_record or (*names, part) in prefixes else names
        elif isinstance(value, Set):  # its JSON form is sorted, and any item has the field names
            value = next(iter(value), None)
        else:
            value = value[part] if isinstance(value, Sequence) and part < len(value) else None
        dumped = dumped[part]
    return names


def _find_field_name(value: Any, dumped: Any, part: str | int) -> str | None:
    """Return the name of the field of `value` that is at `part` in `dumped`, or None if `value` has no fields."""
    if isinstance(part, int):
        return value._fields[part] if hasattr(value, "_fields") else None
    if is_dataclass(value):
        is_complete = len(dumped) == len(fields(value))
        return fields(value)[list(dumped).index(part)].name if is_complete else part
    if (model_fields := getattr(type(value), "__pydantic_fields__", None)) is None:
        return None
    return next((name for name, field in model_fields.items() if field.validation_alias == part), part)


def _get_mapping_value(value: Any, key: str) -> Any:
    """JSON has each key as a string. For a key of another type, any value of the mapping has the field names."""
    if not isinstance(value, Mapping):
        return None
    return value[key] if key in value else next(iter(value.values()), None)


def _get_level(levels: Mapping[tuple[str, ...], str], names: tuple[str, ...]) -> str | None:
    """Return the level of the longest declared path that is a prefix of `names`."""
    return next((levels[names[:end]] for end in range(len(names), 0, -1) if names[:end] in levels), None)


def _iter_schema_constants(schema: Any) -> Iterator[Scalar]:
    """Yield the values that the developer wrote into `schema`, as defaults or as an enum's members."""
    if isinstance(schema, dict):
        yield from list_scalars([schema.get("default"), schema.get("const"), schema.get("enum")])
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _iter_schema_constants(child)


# Confirmed values


def _compute_lookup_keys(caller: Caller, values: Sequence[CheckedValue]) -> list[str]:
    if caller.is_window:  # its request is shared by unrelated conversations
        return []
    owner = (caller.principal.tenant, caller.principal.id, caller.request)
    keys = dict.fromkeys(compute_key(value.value) for value in values[:MAX_CONFIRMATION_KEYS])
    return [compute_digest("confirmed", *owner, key) for key in keys]


async def _load_confirmed_keys(
    env: Environment, caller: Caller, index: SourceIndex, values: Sequence[CheckedValue]
) -> set[str]:
    """Return the values of the writes that the caller has confirmed: in this request, or in the conversation."""
    with index.lock:
        named_ids = set(index.unconfirmed_ids)
    operations = await env.read_ledger(partial(_list_operations, named_ids, _compute_lookup_keys(caller, values)))
    keys: set[str] = set()
    for operation in operations:
        is_own = (operation.tenant, operation.principal) == (caller.principal.tenant, caller.principal.id)
        is_confirmed = is_own and "confirm" in operation.granted and operation.state != "rejected"
        confirmed = compute_confirmed_keys(_get_confirmed_arguments(operation)) if is_confirmed else set()
        keys |= confirmed
        if operation.id in named_ids and operation.state not in ("pending", "approved"):  # it cannot be withdrawn now
            with index.lock:
                index.unconfirmed_ids.discard(operation.id)
                index.confirmed_keys |= confirmed
    return keys


def _get_confirmed_arguments(operation: Operation) -> dict[str, Any]:
    """An approver may have edited an argument after the requester confirmed it."""
    edited_names = {name for name, editor in operation.editors.items() if editor != operation.principal}
    original = {name: value for name, value in (operation.original_arguments or {}).items() if name in edited_names}
    return operation.arguments | operation.edits | dict.fromkeys(edited_names) | original


def _list_operations(operation_ids: set[str], lookup_keys: list[str], transaction: Transaction) -> list[Operation]:
    rows = transaction.fetch_rows("get_key_versions", names=lookup_keys) if lookup_keys else []
    operations = []
    for operation_id in operation_ids | {row[1] for row in rows}:
        with suppress(NoSuchOperation):
            operations.append(get_operation(transaction, operation_id))
    return operations


# Messages


def _describe_failures(
    call: Call,
    index: SourceIndex,
    failures: Sequence[tuple[CheckedValue, Occurrence[ParsedResult] | None]],
    is_invented: bool,
    has_user_messages: bool,
) -> list[Problem]:
    """Return an error for each of the first values. Those with a source come first, since they suggest an attack."""
    failures = sorted(
        {(value.path[0], value.value): (value, found) for value, found in failures}.values(), key=_lacks_source
    )
    sensitive, errors = call.tool.options.sensitive, []
    secrets = Mask(call.arguments, sensitive).secrets if failures else []
    for value, found in failures[:MAX_ERRORS]:
        name = str(value.path[0])
        is_sensitive = name in sensitive
        subject = f"`{name}` has a value" if is_sensitive else f'`{name}` has "{_quote_value(value, secrets)}",'
        subject += " that" if is_sensitive else " which"
        if is_invented:
            advice = "Do not guess. Ask the user for it" + ("." if value.level == "user" else ", or look it up.")
            message = f"{subject} occurs in no user message and no tool result. {advice}"
        else:
            if found:
                message = f"{subject} comes only from {_describe_source(index, found, secrets, is_sensitive)}."
            elif has_user_messages:
                message = f"{subject} occurs in no user message and no tool result."
            else:
                message = f"{subject} cannot be traced to the user, because their messages are not available."
            message += f" {CONFIRMATION_REQUIRED.message}" if call.tool.writes else " Ask the user for it."
        path = name if is_sensitive else _mask_text(".".join(map(str, value.path)), secrets, 0, MAX_QUOTED_LENGTH)
        errors.append(Problem(f"{'ungrounded' if is_invented else 'untrusted'}_{name}", message, path))
    if len(failures) > MAX_ERRORS:
        last = errors[-1]
        note = f" {len(failures) - MAX_ERRORS:,} more values are not grounded either."
        errors[-1] = Problem(last.code, last.message + note, last.path)
    return errors


def _lacks_source(failure: tuple[CheckedValue, Occurrence[ParsedResult] | None]) -> bool:
    return failure[1] is None


def _quote_value(value: CheckedValue, secrets: Sequence[str]) -> str:
    return _mask_text(str(value.value), secrets, 0, MAX_QUOTED_LENGTH)


def _describe_source(
    index: SourceIndex, found: Occurrence[ParsedResult], secrets: Sequence[str], is_sensitive: bool
) -> str:
    """Name the source of an occurrence, and quote the text around it."""
    result, text, start, end = found
    tool = index.find_tool(result.source.name)
    if tool and isinstance(result.arguments, dict):
        secrets = [*secrets, *Mask(result.arguments, tool.options.sensitive).secrets]
    first = text.rfind(STRING_SEPARATOR, 0, start) + 1
    last = len(text) if (separator := text.find(STRING_SEPARATOR, end)) < 0 else separator
    replacement = MASK if is_sensitive else _mask_text(text[start:end], secrets, 0, MAX_QUOTED_LENGTH)
    before, after = text[first:start], text[end:last]
    excerpt = (
        _mask_text(before, secrets, len(before) - EXCERPT_MARGIN, len(before))
        + replacement
        + _mask_text(after, secrets, 0, EXCERPT_MARGIN)
    )
    name = _mask_text(result.source.name, secrets, 0, MAX_QUOTED_LENGTH)
    origin = "the instructions" if result.source.role == "system" else f"a result of {name or 'a tool'}"
    return f'{origin}: "{excerpt.strip()}"'


def _mask_text(text: str, secrets: Sequence[str], start: int, end: int) -> str:
    """Return `text[start:end]` as one printable line, with `secrets` masked in any case and with any spacing."""
    start, margin = max(0, start), 2 * max(map(len, secrets), default=0)  # a secret may cross either end
    offset = max(0, start - margin)
    window = fold_case(text[offset : end + margin])
    positions = [offset + index for index, character in enumerate(window) if not character.isspace()]
    compact, hidden = "".join(window.split()), set[int]()
    for secret in filter(None, ("".join(fold_case(secret).split()) for secret in secrets)):
        position = -1
        while (position := compact.find(secret, position + 1)) >= 0:
            hidden.update(range(positions[position], positions[position + len(secret) - 1] + 1))
    pieces = ["…"] * (start > 0)
    for position, character in enumerate(text[start:end], start):
        if position not in hidden:
            pieces.append(character if character.isprintable() or character.isspace() else ascii(character)[1:-1])
        elif position == start or position - 1 not in hidden:
            pieces.append(MASK)
    return re.sub(r"\s+", " ", "".join(pieces)) + "…" * (end < len(text))
