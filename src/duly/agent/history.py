"""Changes to a conversation before a request: trimming it to `context_tokens`, and refreshing its writes' statuses.

An exchange is a message with the tool results that follow it. Trimming drops the oldest exchanges whole, so that a
call is never separated from its result or its reasoning, and puts one note in their place.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

import msgspec

from duly.actions import parsing
from duly.agent.action_sets import ActionSet
from duly.agent.config import AgentGraph
from duly.agent.tool_results import (
    RECORD_MARKER,
    TRIM_NOTE_PREFIX,
    decode_or_keep_text,
    format_status_note,
    get_handoff_target,
    is_rejection_feedback,
    is_trim_note,
    truncate_value,
)
from duly.agent.transcript import Transcript
from duly.concurrency import IOBackend
from duly.core import Outcome, Principal, Rejected
from duly.core.serialization import decode_json, encode_json, format_json
from duly.ledger import operations
from duly.models import Media, Message, Reply

BYTES_PER_TOKEN = 3  # close for Chinese and for JSON, and conservative for English
TOKENS_PER_MEDIA = 1500
TRIM_TARGET_RATIO = 0.5  # trimming well below the budget makes it rare, which keeps providers' prompt caches valid
MAX_NOTE_RATIO = 0.3  # of the budget, for the note's records of writes
MAX_NOTED_ARGUMENTS_LENGTH = 500
SUMMARY_INSTRUCTIONS = (
    "Summarise this conversation for the assistant that will carry it on without seeing it. Keep what the user "
    "wants, what was decided, and every name, id and figure that may matter. Use at most {words} words."
)
NON_FINAL_STATUSES = ("pending", "unknown")
OPEN_STATUSES = (*NON_FINAL_STATUSES, "accepted")  # those that a later turn reports a change of
ESSENTIAL_FIELDS = ("action", "status", "operation_id")
STATUS_NOTE_HEADING = "These earlier writes have a new status."

type Exchange = list[Message]


def estimate_tokens(messages: Iterable[Message]) -> int:
    """Estimate from the encoded size, since each provider has its own tokenizer."""
    token_count = 0
    for message in messages:
        content = (message.original, message.role) if message.original else (message.text, message.calls, message.role)
        token_count += len(encode_json(content)) // BYTES_PER_TOKEN
        token_count += TOKENS_PER_MEDIA * sum(isinstance(part, Media) for part in message.parts)
    return token_count


@lru_cache(maxsize=256)
def estimate_request_overhead(actions: ActionSet, instructions: str) -> int:
    """Estimate the tokens of a request's instructions and tool definitions."""
    definitions = [(action.name, action.description, action.schema) for action in actions.offered]
    return len(encode_json((instructions, definitions))) // BYTES_PER_TOKEN


class TokenCounter:
    """Estimates the tokens of an append-only conversation, measuring each message once."""

    def __init__(self) -> None:
        self._message_count = self._token_count = 0

    def count_tokens(self, messages: Sequence[Message]) -> int:
        self._token_count += estimate_tokens(messages[self._message_count :])
        self._message_count = len(messages)
        return self._token_count


class TrimNote(msgspec.Struct, omit_defaults=True):
    """What replaces the dropped exchanges.

    Attributes:
        writes: The records of their writes, oldest first.
        earlier_write_counts: The number of writes that no longer have a record, by action and status.
        summary: The model's summary of them, if one was requested.
    """

    writes: list[Any] = []  # first, so that each note starts with the text of the previous one, which is stored once
    earlier_write_counts: dict[str, dict[str, int]] = {}
    summary: str = ""

    def limit_writes(self, max_bytes: int) -> None:
        """Replace the oldest records by counts until the rest fit `max_bytes`. Writes that are not final go last.

        Those first lose all but `ESSENTIAL_FIELDS`, by which a later turn still reports their new status.
        """
        if len(encode_json(self.writes)) <= max_bytes:
            return
        # An operation has several records if its status has changed. The last one is current.
        records = {_get_field(record, "operation_id") or index: record for index, record in enumerate(self.writes)}
        excess_bytes = len(encode_json(list(records.values()))) - max_bytes
        open_keys = [key for key, record in records.items() if _get_field(record, "status") in OPEN_STATUSES]
        final_keys = [key for key, record in records.items() if _get_field(record, "status") not in OPEN_STATUSES]
        for keys, should_remove in (final_keys, True), (open_keys, False), (open_keys, True):
            for key in keys:
                if excess_bytes <= 0:
                    break
                excess_bytes -= len(encode_json(records[key]))
                if should_remove:
                    self._count_write(records.pop(key))
                else:
                    records[key] = {name: _get_field(records[key], name) for name in ESSENTIAL_FIELDS}
                    excess_bytes += len(encode_json(records[key]))
        self.writes = list(records.values())

    def _count_write(self, record: Any) -> None:
        counts = self.earlier_write_counts.setdefault(_get_field(record, "action"), {})
        status = _get_field(record, "status")
        counts[status] = counts.get(status, 0) + 1


def _get_field(record: Any, name: str) -> str:
    """Return a string field of a write's record, or "". A history from a client can hold any value."""
    value = record.get(name) if isinstance(record, dict) else None
    return value if isinstance(value, str) else ""


class TrimPlan:
    """The exchanges to drop from `messages` so that they fit `max_tokens`, and the note that replaces them."""

    def __init__(self, messages: Sequence[Message], max_tokens: int, write_tool_names: Container[str]) -> None:
        self.dropped: list[Message] = []
        self._note = TrimNote()
        self._kept: list[Message] = []
        exchanges = _split_exchanges(messages)
        pinned_indexes = _find_pinned_indexes(exchanges)
        remaining_tokens = estimate_tokens(messages)
        max_note_tokens, note_tokens = max_tokens * MAX_NOTE_RATIO, 0
        for index, exchange in enumerate(exchanges):
            is_over_target = remaining_tokens + min(note_tokens, max_note_tokens) > max_tokens * TRIM_TARGET_RATIO
            if previous_note := _parse_trim_note(exchange[0]):
                writes, previous_note.writes = previous_note.writes, self._note.writes
                self._note = previous_note
            elif is_over_target and index not in pinned_indexes:
                writes = list(_iter_write_records(exchange, write_tool_names))
                self.dropped += exchange
            else:
                self._kept += exchange
                continue
            self._note.writes += writes
            remaining_tokens -= estimate_tokens(exchange)
            note_tokens += len(encode_json(writes)) // BYTES_PER_TOKEN
        self._note.limit_writes(int(max_note_tokens * BYTES_PER_TOKEN))

    def build_messages(self) -> list[Message]:
        """Return the kept messages, with the note after the leading system messages."""
        start = next((index for index, message in enumerate(self._kept) if message.role != "system"), len(self._kept))
        return [*self._kept[:start], Message("user", TRIM_NOTE_PREFIX + format_json(self._note)), *self._kept[start:]]

    def build_summary_prompt(self, max_tokens: int) -> Message:
        """Return the last `max_tokens` of the dropped messages as text, so that the request needs no tools."""
        lines = []
        for message in self.dropped:
            lines += [f"{message.role}: {message.text}"] if message.text else []
            lines += [f"{message.role} calls {call.name}: {call.arguments}" for call in message.calls]
        text = "\n".join(lines).encode()[-max_tokens * BYTES_PER_TOKEN :].decode(errors="ignore")
        return Message("user", f"{self._note.summary}\n\n{text}".strip())

    def set_summary(self, reply: Reply, max_bytes: int) -> None:
        """Use `reply` as the summary. If it is truncated or empty, keep the previous summary."""
        with suppress(Rejected):
            if not reply.cut_off and (summary := parsing.get_visible_text(reply.message.text)):
                max_length = len(summary.encode(errors="replace")[:max_bytes].decode(errors="ignore"))
                self._note.summary = truncate_value(summary, max_length)


def _split_exchanges(messages: Iterable[Message]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for message in messages:
        if message.role == "tool" and exchanges:
            exchanges[-1].append(message)
        else:
            exchanges.append([message])
    return exchanges


def _find_pinned_indexes(exchanges: list[Exchange]) -> set[int]:
    """Find the system messages, the last exchange, the prompt, and the handoff that names the active agent."""
    indexes, prompt_index, handoff_index = {len(exchanges) - 1}, -1, -1
    for index, (message, *results) in enumerate(exchanges):
        if message.role == "system":
            indexes.add(index)
        elif message.role == "user" and not is_rejection_feedback(message):
            prompt_index = index
        elif any(map(get_handoff_target, results)):
            handoff_index = index
    return indexes | {prompt_index, handoff_index}


def _parse_trim_note(message: Message) -> TrimNote | None:
    if is_trim_note(message):
        with suppress(ValueError):
            return msgspec.convert(decode_json(message.text.removeprefix(TRIM_NOTE_PREFIX)), TrimNote)
    return None


def _iter_write_records(exchange: Exchange, write_tool_names: Container[str]) -> Iterator[Any]:
    message, *results = exchange
    if message.role == "user":
        note = decode_or_keep_text(message.text.partition(RECORD_MARKER)[2])
        if isinstance(note, dict) and isinstance(note.get("writes"), list):
            yield from note["writes"]
    result_texts = {result.call_id: result.text for result in results}
    for call in message.calls:
        text = result_texts.get(call.id, "")
        if not isinstance(result := decode_or_keep_text(text), dict):
            result = {"result": truncate_value(text, MAX_NOTED_ARGUMENTS_LENGTH)}
        if isinstance(result.get("writes"), list):  # a delegate's result
            yield from result["writes"]
        elif call.name in write_tool_names or "operation_id" in result:
            result.pop("value", None)
            arguments = truncate_value(decode_or_keep_text(call.arguments), MAX_NOTED_ARGUMENTS_LENGTH)
            yield {"action": call.name, "arguments": arguments, **result}


async def insert_status_note(io: IOBackend, graph: AgentGraph, principal: Principal, transcript: Transcript) -> None:
    """Insert a note before the prompt about writes that the history has as not final and that have changed.

    The history's own messages are not edited, because providers cache and sign them.
    """
    changed = []
    for operation_id, status in _get_reported_statuses(transcript.messages).items():
        if status in OPEN_STATUSES:
            outcome = await _find_own_outcome(io, graph, principal, operation_id)
            if outcome and outcome.status != status:
                changed.append(outcome)
    if changed:
        max_length = graph.get_max_result_length(graph.get_agent(transcript.active_agent))
        note = Message("user", format_status_note(STATUS_NOTE_HEADING, changed, max_length))
        transcript.messages.insert(-1 if transcript.messages[-1].role == "user" else len(transcript.messages), note)
        transcript.stored_count = 0


async def deliver_status_notes(io: IOBackend, graph: AgentGraph, principal: Principal, transcript: Transcript) -> None:
    """Mark the final outcomes in the status notes after the model's last message as delivered.

    Call this once the model has replied to them. They are read from `transcript`, which may have been stored since.
    """
    unanswered = takewhile(lambda message: message.role == "user", reversed(transcript.messages))
    notes = [message for message in unanswered if message.text.startswith(STATUS_NOTE_HEADING)]
    operation_ids = []
    for operation_id, status in _get_reported_statuses(notes).items():
        outcome = await _find_own_outcome(io, graph, principal, operation_id)
        if outcome and outcome.status == status and status not in NON_FINAL_STATUSES:
            operation_ids.append(operation_id)
    for runtime in graph.list_ledger_runtimes() if operation_ids else ():
        await runtime.executor.mark_delivered(io, operation_ids)


def _get_reported_statuses(messages: Iterable[Message]) -> dict[str, object]:
    """Map each operation id in a tool result, a delegate's result or a note to the last status reported for it."""
    statuses = {}
    for message in messages:
        text = message.text if message.role == "tool" else message.text.partition(RECORD_MARKER)[2]
        if '"operation_id"' in text and isinstance(result := decode_or_keep_text(text), dict):
            for record in result["writes"] if isinstance(result.get("writes"), list) else [result]:
                match record:
                    case {"operation_id": str(operation_id), "status": status}:
                        statuses[operation_id] = status
    return statuses


async def _find_own_outcome(
    io: IOBackend, graph: AgentGraph, principal: Principal, operation_id: str
) -> Outcome | None:
    """Return the outcome only if it is `principal`'s own: a history from a client can name any operation."""
    for runtime in graph.list_writing_runtimes():
        with suppress(operations.NoSuchOperation):
            operation = await runtime.ledger.read(io, partial(operations.get_operation, operation_id=operation_id))
            is_own = (operation.tenant, operation.principal) == (principal.tenant, principal.id)
            return await runtime.executor.get_outcome(io, operation_id) if is_own else None
    return None
