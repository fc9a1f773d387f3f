"""Recorded calls, for a backtest: those in a ledger, and those in a conversation in the Chat Completions form."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from duly.actions.parsing import parse_arguments
from duly.concurrency import BLOCKING_IO, run_sync
from duly.core import Principal, Proposal, Rejected
from duly.core.serialization import decode_json
from duly.ledger import Ledger, Transaction, decisions, operations
from duly.ledger.decisions import DecisionRecord
from duly.ledger.operations import WINDOW_RUN_ID, Operation
from duly.runtime.calls import Caller, ToolRegistry
from duly.runtime.sources import ALREADY_CHECKED, Conversation, SourceIndex, SourceReader, parse_messages
from duly.tools.invocation import resembles_error

PAGE_SIZE = 500
WINDOW_SECONDS = 600
# The ledger has no messages, so these decisions cannot be evaluated again.
GROUNDING_PREFIXES = ("untrusted_", "ungrounded_")

type Verdict = Literal["run", "hold", "reject", "replay"]
type ChatMessage = Mapping[str, Any]


class RecordedCall(NamedTuple):
    """A call, and what happened to it.

    Attributes:
        source: Where it is recorded: an id in the ledger, or a position in a file.
        arguments: Its arguments, or why they cannot be parsed.
        verdict: What was done with it.
        has_effect: Whether it counts towards limits and duplicate detection if it runs.
        time: When it was made, in seconds since the epoch.
        sensitive: The arguments that were sensitive then.
    """

    source: str
    action: str
    arguments: dict[str, Any] | Rejected
    caller: Caller
    verdict: Verdict
    has_effect: bool
    time: float
    sensitive: tuple[str, ...] = ()

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.action, {} if isinstance(self.arguments, Rejected) else self.arguments)


# The ledger


def iter_ledger_calls(ledger: Ledger) -> Iterator[RecordedCall]:
    """Yield the writes in `ledger`, and the calls that its policy rejected, oldest first."""
    streams = [_iter_pages(ledger, read_page) for read_page in (_read_operations, _read_decisions)]
    return heapq.merge(*streams, key=lambda call: call.source.partition("_")[2])  # an id has its time after the prefix


def count_ledger_calls(ledger: Ledger) -> int:
    """Return an upper bound for the number of calls that `iter_ledger_calls` yields."""
    rows = run_sync(ledger.read(BLOCKING_IO, lambda transaction: transaction.fetch_rows("count_recorded_calls")))
    return int(rows[0][0])


def _iter_pages(
    ledger: Ledger, read_page: Callable[[str, Transaction], tuple[list[RecordedCall], str]]
) -> Iterator[RecordedCall]:
    after = ""
    while True:
        calls, after = run_sync(ledger.read(BLOCKING_IO, partial(read_page, after)))
        yield from calls
        if not after:
            return


def _read_operations(after: str, transaction: Transaction) -> tuple[list[RecordedCall], str]:
    page = operations.list_operations(transaction, after, PAGE_SIZE, None, None)
    # A write of an atomic batch that never started was not decided by the policy, or is in the decision log.
    selected = [each for each in page if not each.undoes and (each.attempt_count or not each.batch)]
    return [_convert_operation(transaction, operation) for operation in selected], page[-1].id if page else ""


def _convert_operation(transaction: Transaction, operation: Operation) -> RecordedCall:
    was_held = bool(operation.required_approvals or operation.granted)
    if "confirm" in (*operation.required_approvals, *operation.granted):
        codes = [
            code for event in operations.list_events(transaction, operation.id)[:1] for code in event.codes.split()
        ]
        was_held = not (codes and all(code.startswith(GROUNDING_PREFIXES) for code in codes))
    window = WINDOW_SECONDS if operation.run == WINDOW_RUN_ID else None
    return RecordedCall(
        operation.id,
        operation.action,
        operation.original_arguments or operation.proposed or operation.arguments,
        Caller(operation.requester, operation.request, window, conversation=ALREADY_CHECKED),
        "hold" if was_held else "run",
        operation.attempt_count > 0 and not operation.has_no_effect,
        operation.created_at,
        operation.sensitive,
    )


def _read_decisions(after: str, transaction: Transaction) -> tuple[list[RecordedCall], str]:
    page = decisions.list_decisions(transaction, count=PAGE_SIZE, after=after, observed=False)
    return [_convert_decision(record) for record in page if _is_repeatable(record)], page[-1].id if page else ""


def _is_repeatable(record: DecisionRecord) -> bool:
    """Return whether the record has the whole call, and the declarations alone decided it."""
    if record.is_partial or record.operation_id or record.layer == "effect":
        return False
    return record.code != "paused" and not record.code.startswith(GROUNDING_PREFIXES)


def _convert_decision(record: DecisionRecord) -> RecordedCall:
    principal = Principal(record.principal, record.tenant, record.scopes)
    window = WINDOW_SECONDS if record.run == WINDOW_RUN_ID else None
    caller = Caller(principal, record.request, window, conversation=ALREADY_CHECKED)
    return RecordedCall(record.id, record.action, record.arguments, caller, "reject", True, record.created_at)


# Conversations


def parse_conversation(line: str) -> Sequence[ChatMessage]:
    """Return the messages in one line of JSON Lines. Raises `ValueError`, whose message quotes none of them."""
    try:
        record = decode_json(line)
    except UnicodeError:
        raise ValueError("It is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        hint = "It has a NUL, as UTF-16 does. Save the file as UTF-8." if "\0" in line else f"It is not JSON: {error}."
        raise ValueError(hint) from None
    if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
        raise ValueError('It is not an object with a list "messages".')
    conversation = parse_messages(record["messages"])
    messages = conversation.list_messages() if conversation else ()
    for index, message in enumerate(messages):
        if message.get("function_call"):
            raise ValueError(f"messages[{index}] has the deprecated `function_call`. Convert it to `tool_calls`.")
        calls = message.get("tool_calls") or ()
        if not all(_is_function_call(call) for call in calls) or not isinstance(message.get("tool_call_id") or "", str):
            raise ValueError(f'messages[{index}] has a call that is not {{"id", "function": {{"name", "arguments"}}}}.')
    return messages


def _is_function_call(call: ChatMessage) -> bool:
    match call:
        case {"function": {"name": str()} as function}:
            return isinstance(function.get("arguments"), str | dict | None) and isinstance(call.get("id") or "", str)
    return False


class _Prefix(Sequence[ChatMessage]):
    """The first `length` messages. Copying them for each call would take quadratic time."""

    def __init__(self, messages: Sequence[ChatMessage], length: int) -> None:
        self._messages, self._length = messages, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        selected = range(self._length)[index]
        return self._messages[selected] if isinstance(selected, int) else [self._messages[each] for each in selected]


def iter_conversation_calls(
    source: str, messages: Sequence[ChatMessage], registry: ToolRegistry, principal: Principal, time: float
) -> Iterator[RecordedCall]:
    """Yield the calls in `messages`. Each user message starts a request. Evaluate a call before taking the next."""
    index, reader = SourceIndex(registry.find_by_name), SourceReader()
    indexed_count = turn_count = 0
    for position, message in enumerate(messages):
        turn_count += message["role"] == "user"
        if message["role"] != "assistant" or not (calls := message.get("tool_calls")):
            continue
        index.add_sources(reader.iter_sources(messages[indexed_count : position + 1]))
        indexed_count = position + 1
        conversation = Conversation(_Prefix(messages, indexed_count), index)
        caller, results = (
            Caller(principal, f"turn {turn_count}", conversation=conversation),
            _get_results(messages, position),
        )
        for call in calls:
            function, queue = call["function"], results[call.get("id") or ""]
            verdict, has_effect = _parse_result(queue.popleft() if queue else "")
            arguments = _parse_call_arguments(function.get("arguments"))
            yield RecordedCall(
                f"{source}:messages[{position}]", function["name"], arguments, caller, verdict, has_effect, time
            )


def _get_results(messages: Sequence[ChatMessage], position: int) -> defaultdict[str, deque[Any]]:
    """Return the content of the tool messages that follow the one at `position`, by call id, which may repeat."""
    results: defaultdict[str, deque[Any]] = defaultdict(deque)
    while (position := position + 1) < len(messages) and messages[position]["role"] == "tool":
        results[messages[position].get("tool_call_id") or ""].append(messages[position].get("content"))
    return results


def _parse_call_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any] | Rejected:
    try:
        return arguments if isinstance(arguments, dict) else parse_arguments(arguments or "")
    except Rejected as rejection:
        return rejection


def _parse_result(content: Any) -> tuple[Verdict, bool]:
    """Return what a result says was done with its call, and whether the call had an effect or would have had one."""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    value = content
    if isinstance(content, str) and '"status"' in content:
        with suppress(ValueError, ArithmeticError, RecursionError):
            value = decode_json(content)
    match value:
        case {"status": "rejected", "errors": [{"code": "denied" | "approval_expired"}, *_]}:
            return "hold", False
        case {"status": "rejected", "errors": list()}:
            return "reject", True
        case {"status": "pending", "operation_id": str()}:
            return "hold", False
        case {"status": str(), "operation_id": str(), "replayed": True}:
            return "replay", False
        case {"status": str(status), "operation_id": str()}:
            return "hold" if "arguments_as_approved" in value else "run", status != "failure"
    return "run", not resembles_error(content)
