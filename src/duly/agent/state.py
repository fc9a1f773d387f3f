"""The state of a run, its encoding in the ledger, and the public values that report it.

The structs are part of the ledger's format. `field(name=...)` gives a stored name, and a new field needs a default.
"""

import dataclasses
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from duly.agent.tool_results import (
    DEFAULT_MAX_RESULT_LENGTH,
    INTERRUPTED_RESULT,
    PENDING_QUESTION_RESULT,
    format_pending_approval,
    format_pending_delegate,
    is_trim_note,
)
from duly.agent.transcript import StopReason, ToolCallState, Transcript
from duly.core import TAKEN_STATUSES, Outcome, Proposal
from duly.core.serialization import Mask, format_json, parse_json_float, to_json_values
from duly.ledger.limits import normalize_text
from duly.ledger.runs import StoredState
from duly.models import NO_USAGE, Message, Usage
from duly.models.pricing import RequestUsage, compute_cost, sum_usage_by_model
from duly.runtime.fingerprints import canonicalize

type RunStatus = Literal["done", "waiting", "unsettled", "failed", "stopped"]


@dataclasses.dataclass(frozen=True, slots=True)
class Thought:
    """One call to `think` or `analyze`."""

    action: str
    text: str
    title: str = ""


@dataclasses.dataclass(frozen=True, slots=True)
class WaitingCall:
    """A call that waits: a pending write has an `operation_id`, and a call to `ask_user` a `question`."""

    operation_id: str | None
    question: str | None


@dataclasses.dataclass(frozen=True)
class Run[T]:
    """One chat turn that has ended or is waiting.

    Attributes:
        id: The id that `resume` takes.
        status: Derived from the ledger, whatever the model said. `unsettled` takes precedence over the others, and
            `failed` replaces only `done`.
        output: The model's answer, once it has given one.
        outcomes: The run's writes, each once, in the order in which they were proposed.
        question: The question that the run waits for an answer to, if any.
        usage: Tokens and requests, including those of delegates.
        request: The request that its calls were made under.
        agent: The name of the active agent.
        thoughts: The model's reasoning steps.
        stopped_by: The budget that was exhausted, if any.
        conversation_id: The stored conversation that it is a turn of, if any.
        waiting_calls: The calls that wait for a person, by the `call_id` of their events.
    """

    id: str
    status: RunStatus
    output: T | None
    outcomes: list[Outcome]
    question: str | None
    usage: Usage
    request: str
    agent: str
    thoughts: list[Thought]
    stopped_by: StopReason | None
    _messages: list[Message] = dataclasses.field(repr=False, compare=False)
    conversation_id: str | None = None
    waiting_calls: dict[str, WaitingCall] = dataclasses.field(default_factory=dict, repr=False)
    _request_usages: list[RequestUsage] = dataclasses.field(default_factory=list, repr=False, compare=False)

    @cached_property
    def cost(self) -> Decimal | None:
        """What its requests cost in US dollars, including those of delegates. None if a model has no known price."""
        # Format 5 stored only a run's total usage.
        is_complete = sum(request.usage.requests for request in self._request_usages) == self.usage.requests
        return compute_cost(self._request_usages) if is_complete else None

    @cached_property
    def usage_by_model(self) -> dict[str, Usage]:
        """`usage`, by the `provider/name` of the model that replied."""
        return sum_usage_by_model(self._request_usages)

    def to_json(self) -> dict[str, Any]:
        """Return the run as JSON values, without its messages. `cost` is a string, and `outcomes` are masked."""
        return {
            "id": self.id,
            "status": self.status,
            "output": to_json_values(self.output),
            "outcomes": [outcome.to_json() for outcome in self.outcomes],
            "question": self.question,
            "request": self.request,
            "usage": msgspec.to_builtins(self.usage),
            "cost": None if self.cost is None else f"{self.cost:f}",
        }

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation as plain JSON, for the next turn's `history`, with this provider or another."""
        return [message.to_json() for message in self._messages]


class Event(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    """One event of a streamed run. `agent` is the name of the active agent, and `run_id` the run's id.

    | `type` | Also has |
    | --- | --- |
    | `text` | `text`: a chunk of the model's text |
    | `proposal` | `proposal`: a call, before it is validated; `call_id`; `sensitive`: what `to_json` masks |
    | `outcome` | `outcome`: the outcome of a call; `call_id`: the same as that of its proposal |
    | `handoff` | `agent` is the target of the handoff |
    | `waiting` | `run`, and `text` if it has a question |
    | `end` | `run`; always the last event |
    """

    type: Literal["text", "proposal", "outcome", "handoff", "waiting", "end"]
    agent: str
    text: str = ""
    proposal: Proposal | None = None
    outcome: Outcome | None = None
    run: Run[Any] | None = None
    run_id: str = ""
    call_id: str | None = None
    sensitive: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the event as JSON values, with sensitive arguments masked. A field that it does not have is None."""
        proposal = self.proposal and {
            "action": self.proposal.action,
            "arguments": Mask(self.proposal.arguments, self.sensitive)(to_json_values(self.proposal.arguments)),
        }
        return {
            "type": self.type,
            "agent": self.agent,
            "run_id": self.run_id,
            "call_id": self.call_id,
            "text": self.text,
            "proposal": proposal,
            "outcome": self.outcome and self.outcome.to_json(),
            "run": self.run and self.run.to_json(),
        }


class WriteTarget(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a write was aimed at, as far as its arguments are valid.

    Attributes:
        resources: The normalised declared resources. Empty if there are none, or if an invalid argument names one.
        identifiers: The identifiers in its arguments, by path.
        is_validated: Whether the arguments passed the schema.
        invalid_paths: The paths of the values that did not.
        idempotent_fingerprint: The call's fingerprint if its tool is `idempotent`, and otherwise "".
    """

    resources: tuple[str, ...] = ()
    identifiers: dict[str, str] = {}
    is_validated: bool = False
    invalid_paths: tuple[str, ...] = ()
    idempotent_fingerprint: str = ""

    def get_key(self) -> tuple[frozenset[str], frozenset[str]]:
        """Return a value that is equal for validated calls with the same target."""
        return frozenset(self.resources), frozenset(self.identifiers.values())

    def is_consistent_with(self, other: WriteTarget) -> bool:
        """Return whether the two agree wherever both are known."""
        if self.resources and other.resources and set(self.resources) != set(other.resources):
            return False
        values_by_argument = defaultdict[str, set[str]](set)
        for path, text in other.identifiers.items():
            values_by_argument[path.partition(".")[0]].add(text)
        for path, text in self.identifiers.items():
            values = values_by_argument.get(path.partition(".")[0], {text})
            # A malformed value has to change, unless its only fault is that it is not in a list.
            if text not in values and (path not in self.invalid_paths or f"{path}.0" in other.identifiers):
                return False
        return True


class WriteRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One proposed write: an operation in the ledger, or a `rejection` that never became one.

    Format 5 has no `target` or `reply_number`, and has the resources, not normalised, in `legacy_resources`.
    """

    agent: str
    transcript_key: str = msgspec.field(name="key")
    operation_id: str | None = msgspec.field(default=None, name="operation")
    rejection: Outcome | None = msgspec.field(default=None, name="rejected")
    target: WriteTarget | None = None
    reply_number: int | None = None
    legacy_resources: tuple[str, ...] = msgspec.field(default=(), name="resources")

    def to_storable(self) -> WriteRecord:
        if self.rejection is None:
            return self
        return replace(
            self, rejection=dataclasses.replace(self.rejection, arguments=to_json_values(self.rejection.arguments))
        )


class _ProposedWrite(NamedTuple):
    reply_number: int
    target: WriteTarget
    outcome: Outcome


def _are_validated_failures_corrected(failures: list[_ProposedWrite], success_replies: list[int]) -> bool:
    """Return whether each distinct write among `failures`, which have one target, has a later success of its own.

    Failures in different replies are attempts at one write, unless they differ in a one-word argument such as a name.
    """
    arguments_by_reply, last_reply_by_words = defaultdict[int, set[str]](set), {}
    for reply_number, _, outcome in failures:
        arguments = canonicalize(outcome.arguments)
        arguments_by_reply[reply_number].add(ascii(arguments))
        words = tuple(value.casefold() for value in arguments.values() if isinstance(value, str) and value.isalpha())
        last_reply_by_words[words] = reply_number
    required_counts = [(len(arguments), number) for number, arguments in arguments_by_reply.items()]
    required_counts += enumerate(sorted(last_reply_by_words.values(), reverse=True), 1)
    return all(count <= len(success_replies) - bisect_right(success_replies, reply) for count, reply in required_counts)


def _are_invalid_calls_corrected(failures: list[_ProposedWrite], successes: list[_ProposedWrite]) -> bool:
    """Return whether each distinct call among `failures`, which are of one reply, has a later success of its own."""
    unused = [success.target for success in successes if success.reply_number > failures[0].reply_number]
    targets = {repr(failure.outcome.arguments): failure.target for failure in failures}
    for target in sorted(targets.values(), key=lambda target: -len(target.identifiers)):  # the most specific first
        index = next((index for index, other in enumerate(unused) if target.is_consistent_with(other)), None)
        if index is None:
            return False
        del unused[index]
    return True


class WriteLog:
    """The writes that a run has proposed, and the last outcome that it has seen of each operation."""

    def __init__(self) -> None:
        self.records: list[WriteRecord] = []
        self._outcomes: dict[str, Outcome] = {}

    def add_write(self, transcript: Transcript, reply_number: int, target: WriteTarget, outcome: Outcome) -> None:
        rejection = None if outcome.operation_id else outcome
        self.records.append(
            WriteRecord(transcript.active_agent, transcript.key, outcome.operation_id, rejection, target, reply_number)
        )
        if outcome.operation_id:
            self.update_outcome(outcome)

    def update_outcome(self, outcome: Outcome) -> None:
        """Record an operation's current outcome. A replay with the same status does not replace the original."""
        assert outcome.operation_id is not None
        previous = self._outcomes.get(outcome.operation_id)
        if previous is None or previous.status != outcome.status:
            self._outcomes[outcome.operation_id] = outcome
        elif outcome.status == "pending":  # a review may have changed its approvers, arguments and preview
            self._outcomes[outcome.operation_id] = dataclasses.replace(outcome, replayed=previous.replayed)

    def get_preview(self, operation_id: str) -> Any:
        return outcome.preview if (outcome := self._outcomes.get(operation_id)) else None

    def get_stale_operations(self) -> dict[str, str]:
        """Map each operation that may have changed since it was seen to the agent whose runtime has it."""
        return {
            record.operation_id: record.agent
            for record in self.records
            if record.operation_id
            and (record.operation_id not in self._outcomes or self._get_outcome(record).status != "success")
        }

    def list_outcomes(self, transcript_key: str = "") -> list[Outcome]:
        """Return the outcomes of one conversation and its delegates, each operation that has been seen once."""
        outcomes = {
            record.operation_id or index: self._get_outcome(record)
            for index, record in enumerate(self.records)
            if record.transcript_key.startswith(transcript_key)
            and (record.rejection or record.operation_id in self._outcomes)
        }
        return list(outcomes.values())

    def has_unknown_write(self) -> bool:
        """Return whether a write is unknown, except an `idempotent` one that an identical success has followed."""
        unknown = set()
        for record in self.records:
            status, fingerprint = (
                self._get_outcome(record).status,
                record.target and record.target.idempotent_fingerprint,
            )
            if status == "unknown":
                unknown.add(fingerprint or record.operation_id)
            elif status == "success" and fingerprint:
                unknown.discard(fingerprint)
        return bool(unknown - {None})

    def has_uncorrected_failure(self) -> bool:
        """Return whether a rejected or failed write has no success of its own, with its tool and target, later."""
        successes: dict[str | int, _ProposedWrite] = {}
        validated, invalid = (defaultdict[tuple[str, object], list[_ProposedWrite]](list) for _ in range(2))
        for index, record in enumerate(self.records):
            outcome = self._get_outcome(record)
            target = record.target or WriteTarget(tuple(map(normalize_text, record.legacy_resources)))
            # A record of format 5 counts as a reply of its own, before every numbered one.
            write = _ProposedWrite(record.reply_number or index - len(self.records), target, outcome)
            if outcome.status in TAKEN_STATUSES:
                successes[record.operation_id or index] = write
            elif outcome.status in ("rejected", "failure") and target.is_validated:
                validated[outcome.action, target.get_key()].append(write)
            elif outcome.status in ("rejected", "failure"):
                invalid[outcome.action, write.reply_number].append(write)
        success_replies = defaultdict[tuple[str, object], list[int]](list)
        for write in successes.values():
            success_replies[write.outcome.action, write.target.get_key()].append(write.reply_number)
        return not all(
            _are_validated_failures_corrected(failures, sorted(success_replies[key]))
            for key, failures in validated.items()
        ) or not all(
            _are_invalid_calls_corrected(
                failures, [each for each in successes.values() if each.outcome.action == action]
            )
            for (action, _), failures in invalid.items()
        )

    def _get_outcome(self, record: WriteRecord) -> Outcome:
        return record.rejection or self._outcomes[record.operation_id or ""]


class RunCounters(msgspec.Struct):
    """What a run has used of its budgets. `call_id_salt` keeps its call ids unique within its request."""

    prompt_digest: str = msgspec.field(name="prompt")
    call_id_salt: str = msgspec.field(name="salt")
    step_count: int = msgspec.field(default=0, name="steps")
    usage: Usage = NO_USAGE
    elapsed_seconds: float = msgspec.field(default=0, name="seconds")
    conversation_id: str | None = None


class Entry(msgspec.Struct, omit_defaults=True):
    """One row of a stored run. It has only the messages, writes and thoughts that are new since the previous row."""

    counters: RunCounters = msgspec.field(name="tally")
    transcripts: list[Transcript]
    writes: list[WriteRecord] = []
    thoughts: list[Thought] = []
    request_usages: list[RequestUsage] = []


_decode_entry = msgspec.json.Decoder(Entry, float_hook=parse_json_float).decode


class RunState:
    """Everything that another process needs to continue a run.

    `transcripts` has the run's own conversation, under the key "", and those of delegates that have not ended.
    """

    def __init__(self, counters: RunCounters, transcripts: Iterable[Transcript]) -> None:
        self.counters = counters
        self.transcripts = {transcript.key: transcript for transcript in transcripts}
        self.writes = WriteLog()
        self.thoughts: list[Thought] = []
        self.request_usages: list[RequestUsage] = []
        self.max_result_length = DEFAULT_MAX_RESULT_LENGTH
        self._stored_write_count = self._stored_thought_count = self._stored_request_count = 0
        self._stored_messages: dict[str, list[Message]] = {}

    @property
    def root_transcript(self) -> Transcript:
        return self.transcripts[""]

    def list_waiting_calls(self) -> list[tuple[str, ToolCallState]]:
        """Return each call that waits for a person, with the `call_id` of its events."""
        return [
            (transcript.key + call_state.call.id, call_state)
            for transcript in self.transcripts.values()
            for call_state in (transcript.step.calls if transcript.step else ())
            if call_state.operation_id or call_state.question is not None
        ]

    def list_open_questions(self) -> list[ToolCallState]:
        return [call_state for _, call_state in self.list_waiting_calls() if call_state.question is not None]

    def list_question_ids(self) -> list[str]:
        return [call_id for call_id, call_state in self.list_waiting_calls() if call_state.question is not None]

    def list_pending_operation_ids(self) -> list[str]:
        return list(dict.fromkeys(state.operation_id for _, state in self.list_waiting_calls() if state.operation_id))

    def get_progress(self) -> object:
        """Return a value that changes when the run ends, gets a reply, or gets the result of a pending write."""
        return self.root_transcript.has_ended, self.counters.step_count, self.list_pending_operation_ids()

    def build_placeholders(self) -> list[Message]:
        """Return a result for each call of the open step, so that the run's messages are a valid `history`."""
        step = self.root_transcript.step
        calls = step.calls if step and not step.is_detached else []
        return [state.to_message(self._format_placeholder(index, state)) for index, state in enumerate(calls)]

    def _format_placeholder(self, index: int, call_state: ToolCallState) -> str:
        if call_state.question:
            return PENDING_QUESTION_RESULT
        if call_state.operation_id:
            preview = self.writes.get_preview(call_state.operation_id)
            return format_pending_approval(call_state.operation_id, preview, self.max_result_length)
        key = self.root_transcript.get_delegate_key(index)
        if any(call_id.startswith(key) for call_id, _ in self.list_waiting_calls()):
            return format_pending_delegate(self.writes.list_outcomes(key), self.max_result_length)
        return INTERRUPTED_RESULT

    def get_status(self) -> RunStatus:
        if self.writes.has_unknown_write():
            return "unsettled"
        if self.root_transcript.stopped_by:
            return "stopped"
        if not self.root_transcript.has_ended:
            return "waiting"
        return "failed" if self.writes.has_uncorrected_failure() else "done"

    def get_checkpoint_state(self) -> StoredState:
        """Return the ledger's state for a run that has ended or is waiting."""
        if self.root_transcript.has_ended:
            return "stopped" if self.root_transcript.stopped_by else "answered"
        return "asking" if self.list_open_questions() else "waiting"

    def encode_entry(self) -> str:
        """Encode the changes since `mark_stored`."""
        transcripts = [
            replace(transcript, messages=_encode_messages(transcript, self._stored_messages.get(key, [])), output=None)
            if key or self.counters.conversation_id is None
            else replace(transcript, messages=[], output=None, stored_count=0)  # the conversation has the messages
            for key, transcript in self.transcripts.items()
        ]
        writes = [record.to_storable() for record in self.writes.records[self._stored_write_count :]]
        thoughts, usages = (
            self.thoughts[self._stored_thought_count :],
            self.request_usages[self._stored_request_count :],
        )
        return format_json(Entry(self.counters, transcripts, writes, thoughts, usages))

    def mark_stored(self) -> None:
        self._stored_write_count, self._stored_thought_count = len(self.writes.records), len(self.thoughts)
        self._stored_request_count = len(self.request_usages)
        for key, transcript in self.transcripts.items():
            start = transcript.stored_count
            self._stored_messages.setdefault(key, [])[start:] = transcript.messages[start:]
            transcript.stored_count = len(transcript.messages)

    @classmethod
    def from_entries(cls, encoded_entries: Iterable[str]) -> RunState:
        entries = [_decode_entry(encoded) for encoded in encoded_entries]
        state = cls(entries[-1].counters, entries[-1].transcripts)
        messages: dict[str, list[Any]] = {}
        for entry in entries:
            state.writes.records += entry.writes
            state.thoughts += entry.thoughts
            state.request_usages += entry.request_usages
            for transcript in entry.transcripts:
                stored = messages.setdefault(transcript.key, [])
                stored[transcript.stored_count :] = [_decode_message(item, stored) for item in transcript.messages]
        for key, transcript in state.transcripts.items():
            transcript.messages, transcript.stored_count = [Message.from_json(item) for item in messages[key]], 0
        state.mark_stored()
        return state


def _encode_messages(transcript: Transcript, stored: list[Message]) -> list[Any]:
    """Encode the messages after the first `transcript.stored_count`.

    Trimming rewrites the list, and a copy of it in each entry would grow quadratically. So a message in `stored` is
    encoded as its index there, and a trim note as `[index of the previous note, common prefix length, suffix,
    new sources]`.
    """
    replaced = list(enumerate(stored[transcript.stored_count :], transcript.stored_count))
    indexes = {id(message): index for index, message in replaced}
    note_index = next((index for index, message in replaced if is_trim_note(message)), None)

    def encode_message(message: Message) -> Any:
        if id(message) in indexes:
            return indexes[id(message)]
        if note_index is None or not is_trim_note(message):
            return message.to_json()
        previous, text = stored[note_index].text, message.text
        length = bisect_left(range(len(previous)), True, key=lambda end: not text.startswith(previous[: end + 1]))
        earlier, sources = stored[note_index].sources or (), message.sources or ()
        if sources[: len(earlier)] != earlier:
            return message.to_json()
        return [note_index, length, text[length:], sources[len(earlier) :]]

    return [encode_message(message) for message in transcript.messages[transcript.stored_count :]]


def _decode_message(item: Any, stored: list[Any]) -> Any:
    match item:
        case int(index):
            return stored[index]
        case [index, length, suffix, *added]:  # format 5 has no sources
            previous = Message.from_json(stored[index])
            sources = (*(previous.sources or ()), *map(tuple, added[0])) if added else None
            return Message("user", previous.text[:length] + suffix, sources=sources)
    return item
