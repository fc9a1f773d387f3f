"""Operations and atomic batches: their records, the transition table, and the queries that read and change them."""

import heapq
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import msgspec
from msgspec import field
from msgspec.structs import replace

from duly.core import Layer, Outcome, Principal, Problem, Rejected, Status
from duly.core.facts import load_facts
from duly.core.serialization import format_json, parse_json_float
from duly.ledger.driver import LedgerError, Transaction
from duly.ledger.limits import release_usage, reserve_usage

# The life cycle

State = Literal[
    "new", "pending", "approved", "queued", "running", "unknown", "accepted", "success", "failure", "rejected"
]  # fmt: skip

# These names are stored. "doubt": the result is unknown. "lapse": the lease expired. "land_late": a write that was
# recorded as failed took effect. "return_late": an attempt reported without changing the state. "tell": delivery.
type EventName = Literal[
    "propose", "confirm", "add_approval", "preview", "approve", "deny", "expire", "queue", "refuse",
    "start", "succeed", "fail", "doubt", "lapse", "resend", "resolve_applied", "resolve_not_applied",
    "accept", "report_applied", "report_not_applied", "land_late", "compensate", "return_late", "tell",
]  # fmt: skip

# For each event, the state after it by the state before it. A state changes only by a row of this table.
TRANSITIONS: frozendict[EventName, dict[State, State]] = frozendict(
    {
        # Before the effect.
        "propose": {"new": "pending", "approved": "pending"},
        "confirm": {"pending": "pending"},
        "add_approval": {"pending": "pending"},
        "preview": {"pending": "pending"},
        "approve": {"pending": "approved"},
        "deny": {"pending": "rejected", "approved": "rejected"},
        "expire": {"pending": "rejected", "approved": "rejected"},
        "queue": {"new": "queued"},
        "refuse": {"pending": "rejected", "approved": "rejected", "queued": "rejected"},
        # The effect.
        "start": {"new": "running", "approved": "running", "queued": "running"},
        "succeed": {"running": "success", "unknown": "success", "accepted": "success"},
        "fail": {"running": "failure", "unknown": "failure", "accepted": "failure"},
        "doubt": {"running": "unknown"},
        "lapse": {"running": "unknown"},
        "resend": {"unknown": "running"},
        "resolve_applied": {"unknown": "success", "accepted": "success"},
        "resolve_not_applied": {"unknown": "failure", "accepted": "failure"},
        "accept": {"running": "accepted", "unknown": "accepted", "failure": "accepted"},
        "report_applied": {"accepted": "success", "failure": "success"},
        "report_not_applied": {"accepted": "failure", "success": "success"},
        # After the effect.
        "land_late": {"failure": "success"},
        "compensate": {"success": "failure"},
        "return_late": {state: state for state in ("running", "unknown", "accepted", "success", "failure")},
        "tell": {"accepted": "accepted", "success": "success", "failure": "failure"},
    }
)

# The status that a caller gets for each state. A running write may still succeed or fail.
STATUS_BY_STATE: frozendict[State, Status] = frozendict(
    {
        "pending": "pending",
        "approved": "pending",
        "queued": "pending",
        "running": "unknown",
        "unknown": "unknown",
        "accepted": "accepted",
        "success": "success",
        "failure": "failure",
        "rejected": "rejected",
    }
)

# The states that make no other write wait. All but "accepted" are final.
SETTLED_STATES: frozenset[State] = frozenset({"accepted", "success", "failure", "rejected"})

WAITING_ERRORS = frozendict(
    approved=Problem("approval_required", "Approved. It runs when a process that has the tool next advances it."),
    queued=Problem("batch_waiting", "It waits until an earlier write of its batch is settled."),
    running=Problem("in_progress", "It is still running, and may take effect. Do not send it again."),
)
LEASE_LAPSED = Problem("lease_lapsed", "The process that sent it died or stalled. It may have taken effect.")
APPROVAL_EXPIRED = Problem(
    "approval_expired", "It was not approved and run in time. Propose it again if it is still needed."
)

# The events of an ordinary write. They are stored in its record, where they add no page to a commit.
INLINE_EVENTS: frozenset[EventName] = frozenset({"start", "succeed", "tell"})

MAX_RECEIVERS = 16
WINDOW_RUN_ID = "window"  # the `run` of the calls whose request is a time window
RUN_DIGEST_LENGTH = 24  # a `similarity_key` ends with the digest of its run


# Records. Their serialized field names are the ledger's format, and a new field needs a default.


class UsageRecord(msgspec.Struct, frozen=True, array_like=True):
    """The `amount` that a write adds to one limit's `counter`, and for how many seconds to `keep` it."""

    counter: str
    amount: str
    keep: float | None


type InlineEvent = tuple[int, float, str, str]  # the version, the time, the event, and the state after it


class Approver(msgspec.Struct, frozen=True):
    """A principal who has approved an operation, with the `scopes` that they had."""

    id: str
    scopes: tuple[str, ...] = ()


class Quorum(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored form of a `duly.Approval`: `count` different approvers, each with all of `scopes`."""

    scopes: tuple[str, ...] = ()
    count: int = 1
    reason: str = ""

    def accepts_scopes(self, scopes: Iterable[str]) -> bool:
        return set(self.scopes).issubset(scopes)

    def count_approvers(self, approvers: Iterable[Approver]) -> int:
        return sum(self.accepts_scopes(approver.scopes) for approver in approvers)


class Operation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The record of one write. Times are in seconds, by the database's clock."""

    id: str
    state: State = "new"
    version: int = 0
    created_at: float = 0
    updated_at: float = 0
    due_at: float | None = None  # when its approval or its lease expires
    events: tuple[InlineEvent, ...] = ()  # its other events are rows of duly_events

    # The call.
    tenant: str
    principal: str
    scopes: tuple[str, ...] = ()
    request: str
    run: str = ""
    prompt_digest: str = ""  # of the agent's run that made it
    action: str
    arguments: dict[str, Any] = {}
    proposed: dict[str, Any] | None = None  # the arguments before validation, if they differ
    sensitive: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    key: str  # the idempotency key
    facts: dict[str, Any] = {}
    fact_types: dict[str, Any] = {}
    messages: tuple[dict[str, Any], ...] = ()  # its conversation, if it has waited and a hook reads `ctx.messages`

    # Duplicate detection.
    digests: tuple[str, ...]  # its fingerprints: as proposed, and as edited
    explicit_defaults: str = ""  # see `Fingerprint`
    similarity_key: str = ""
    once: bool = False  # it has a `once_per` identity
    idempotent: bool = False

    # Approval.
    required_approvals: tuple[str, ...] = field(default=(), name="needs")  # outstanding: "confirm", "approval"
    granted: tuple[str, ...] = ()
    editable: tuple[str, ...] = ()
    edits: dict[str, Any] = {}
    editors: dict[str, str] = {}  # for each edited argument, the id of the principal who last changed it
    entered_decimals: dict[str, str] = {}  # each Decimal edit as text, since a JSON number loses trailing zeros
    original_arguments: dict[str, Any] | None = None  # the arguments before the first edit
    quorums: tuple[Quorum, ...] = ()
    approvers: tuple[Approver, ...] = ()  # since the last edit
    preview: Any = None
    preview_types: Any = None
    previewed_edits: dict[str, Any] = {}  # the value of `edits` when `preview` was computed

    # Attempts.
    charges: tuple[UsageRecord, ...] = ()
    start_token: str = field(default="", name="sender")  # identifies the commit that started it
    attempt_count: int = field(default=0, name="sends")
    in_flight: int = 0  # the number of attempts that have not reported a result
    first_sent_at: float = 0
    alive_until: float = 0  # when the last attempt ended, or its lease expires
    max_lease_expiry: float = field(default=0, name="lease_cap")
    has_returned: bool = field(default=False, name="returned")  # an attempt returned normally

    # The outcome.
    value: Any = None
    reference: str = ""  # the backend's id for a write that it accepted
    errors: tuple[Problem, ...] = ()
    layer: Layer | None = None
    retryable: bool = False
    partial: Any = None
    evidence: Any = None
    verified_at: float | None = None
    settled_at: float = 0
    is_key_reusable: bool = field(default=False, name="key_unspent")  # it was never applied, so a retry takes its key
    pruned: bool = False

    # Delivery.
    undelivered: bool = field(default=False, name="owed")  # the principal has not received the final outcome
    received_by: tuple[str, ...] = ()  # the runs and batches that have received the outcome
    receiver_alive_until: float = field(
        default=0, name="telling_until"
    )  # until then, the last of those is presumed alive
    unclaimed: bool = False  # it ran after approval, and the requester's next identical call gets the outcome
    proposal_undelivered: bool = False  # the run that proposed it did not return, so nobody knows that it is pending

    # Atomic batches.
    batch: str | None = None
    is_referenced: bool = field(default=False, name="cited")  # a batch that did not create it replays it
    undoes: str | None = None  # the operation that it compensates
    undone_value: Any = None

    @property
    def requester(self) -> Principal:
        return Principal(self.principal, self.tenant, self.scopes)

    @property
    def is_settled(self) -> bool:
        return self.state in SETTLED_STATES

    @property
    def is_in_review(self) -> bool:
        return self.state in ("pending", "approved")

    @property
    def awaits_confirmation(self) -> bool:
        return self.state == "pending" and "confirm" in self.required_approvals

    @property
    def has_no_effect(self) -> bool:
        """Whether it is known to have had no effect, which frees its identity."""
        return self.state == "rejected" or (self.state == "failure" and not self.partial)

    @property
    def is_legacy(self) -> bool:
        """Whether it was recorded in format 5, which has other lookup keys."""
        return not self.similarity_key

    @property
    def similarity_entry(self) -> str | None:
        """Its name in the similarity index, which holds the writes that a reworded retry could duplicate."""
        if self.is_legacy or self.idempotent:
            return None
        if self.state == "unknown" or (self.state == "running" and self.attempt_count > 1):
            return self.similarity_key + self.id  # unique, so that no other write can replace it
        if (self.is_settled and self.undelivered) or (self.is_in_review and self.proposal_undelivered):
            return self.format_index_entry(self.similarity_key)
        return None

    def format_index_entry(self, key: str) -> str:
        """Make a similarity `key` unique to this operation. It still ends with the run, which a search can exclude."""
        return f"{key[:-RUN_DIGEST_LENGTH]}{self.id.removeprefix('op_')}{key[-RUN_DIGEST_LENGTH:]}"

    def add_receiver(self, run_id: str) -> tuple[str, ...]:
        """Return `received_by` with `run_id` added."""
        return tuple(dict.fromkeys((*self.received_by, run_id)))[-MAX_RECEIVERS:]

    def is_overdue(self, now: float) -> bool:
        return self.due_at is not None and self.due_at < now

    def get_quorums(self) -> tuple[Quorum, ...]:
        """Return who must approve it. Format 5 stored no quorums, and required any one approver."""
        return self.quorums or ((Quorum(),) if "approval" in (*self.required_approvals, *self.granted) else ())

    def to_outcome(self, arguments: dict[str, Any] | None = None, value: Any = None) -> Outcome:
        """Return its current outcome. `arguments` and `value` are typed forms that replace the stored JSON values."""
        errors = [WAITING_ERRORS[self.state]] if self.state in WAITING_ERRORS else list(self.errors)
        return Outcome(
            status=STATUS_BY_STATE[self.state],
            action=self.action,
            arguments=self.arguments | self.edits if arguments is None else arguments,
            operation_id=self.id,
            value=self.value if value is None else value,
            errors=errors,
            layer=self.layer or ("effect" if errors else None),
            retryable=self.retryable,
            partial=self.partial,
            evidence=self.evidence,
            verified_at=None if self.verified_at is None else datetime.fromtimestamp(self.verified_at, UTC),
            sensitive=self.sensitive,
            principal=self.principal,
            tenant=self.tenant,
            request=self.request,
            run_id=get_public_run_id(self.run),
            facts=dict(load_facts(self.facts, self.fact_types)),
            # The preview of other arguments would mislead a reviewer.
            preview=load_facts(self.preview, self.preview_types) if self.previewed_edits == self.edits else None,
            approvers=[approver.id for approver in self.approvers],
            original_arguments=self.original_arguments,
            reference=self.reference or None,
        )


class OperationChanges(TypedDict, total=False):
    """The fields of an `Operation` that may change. Only `apply_transition` changes `state`."""

    due_at: float | None
    events: tuple[InlineEvent, ...]
    run: str
    arguments: dict[str, Any]
    proposed: dict[str, Any] | None
    resources: tuple[str, ...]
    facts: dict[str, Any]
    fact_types: dict[str, Any]
    messages: tuple[dict[str, Any], ...]
    digests: tuple[str, ...]
    explicit_defaults: str
    similarity_key: str
    idempotent: bool
    required_approvals: tuple[str, ...]
    granted: tuple[str, ...]
    edits: dict[str, Any]
    editors: dict[str, str]
    entered_decimals: dict[str, str]
    original_arguments: dict[str, Any] | None
    quorums: tuple[Quorum, ...]
    approvers: tuple[Approver, ...]
    preview: Any
    preview_types: Any
    previewed_edits: dict[str, Any]
    charges: tuple[UsageRecord, ...]
    start_token: str
    attempt_count: int
    in_flight: int
    first_sent_at: float
    alive_until: float
    max_lease_expiry: float
    has_returned: bool
    value: Any
    reference: str
    errors: tuple[Problem, ...]
    layer: Layer | None
    retryable: bool
    partial: Any
    evidence: Any
    verified_at: float | None
    settled_at: float
    is_key_reusable: bool
    pruned: bool
    undelivered: bool
    received_by: tuple[str, ...]
    receiver_alive_until: float
    unclaimed: bool
    proposal_undelivered: bool
    is_referenced: bool
    undone_value: Any


class Event(NamedTuple):
    """One transition in an operation's history. `codes` holds its error codes, separated by spaces."""

    at: float
    event: str
    state: str
    actor: str
    codes: str


class WriteStep(msgspec.Struct, frozen=True, tag="Write"):
    operation_id: str
    is_own: bool = field(name="own")  # this batch created the operation; a replay is never compensated


class ReadStep(msgspec.Struct, frozen=True, tag="Read"):
    action: str
    arguments: dict[str, Any]
    done: bool = False
    value: Any = None
    errors: tuple[Problem, ...] = ()


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    """The record of an atomic batch. In the state "back" it is being rolled back."""

    id: str
    fingerprint: str  # of the principal and the calls
    tenant: str
    principal: str
    scopes: tuple[str, ...]
    request: str
    steps: tuple[WriteStep | ReadStep, ...]
    state: Literal["forward", "back", "done"] = "forward"
    compensation_ids: tuple[str, ...] = field(default=(), name="undos")  # in the order in which they run
    undelivered: bool = field(default=True, name="owed")  # the principal has not received the final outcomes

    @property
    def write_ids(self) -> list[str]:
        return [step.operation_id for step in self.steps if isinstance(step, WriteStep)]


class _OperationWithoutValue(Operation, frozen=True, kw_only=True):
    """The decoder skips the stored `value`, which may be large. Such a record must not be written back."""

    value: Any = field(default=None, name="_skipped")


class _InlineEvents(msgspec.Struct):
    events: tuple[InlineEvent, ...] = ()


_decode_events = msgspec.json.Decoder(_InlineEvents).decode
_decode_without_value = msgspec.json.Decoder(_OperationWithoutValue, float_hook=parse_json_float).decode
_decode_read = msgspec.json.Decoder(tuple[int, ReadStep], float_hook=parse_json_float).decode
decode_operation = msgspec.json.Decoder(Operation, float_hook=parse_json_float).decode
_decode_batch = msgspec.json.Decoder(Batch, float_hook=parse_json_float).decode


def generate_id(prefix: str) -> str:
    """Return an id that sorts by creation time, which orders listings and keeps new rows adjacent on disk."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{os.urandom(6).hex()}"


def get_public_run_id(run: str) -> str | None:
    """Return `run` if it names a run. A time window and a batch are runs only for duplicate detection."""
    return None if not run or run == WINDOW_RUN_ID or run.startswith("batch_") else run


class NoSuchOperation(Rejected, LookupError):
    """The ledger has no operation with this id, or none that the caller may see."""

    def __init__(self, operation_id: str) -> None:
        super().__init__("authorization", [Problem("unknown_operation", f"There is no operation {operation_id!r}.")])
        self.args = (operation_id,)  # what pickle passes to the constructor


class VersionConflict(LedgerError):
    """The stored operation is not at the version that a change was based on. Nothing was changed."""


# Reading operations


def get_operation(transaction: Transaction, operation_id: str) -> Operation:
    """Return the stored record, without timeouts applied. Raises `NoSuchOperation`."""
    rows = operation_id.isprintable() and transaction.fetch_rows("get_operation", id=operation_id)
    if not rows:
        raise NoSuchOperation(operation_id)
    return decode_operation(rows[0][0])


def list_operations(
    transaction: Transaction, after: str, count: int, status: Status | None, tenant: str | None
) -> list[Operation]:
    """Return up to `count` operations whose ids follow `after`, oldest first."""

    def fetch_page(query: str, **filters: object) -> list[Operation]:
        rows = transaction.fetch_rows(query, after=after, count=count, tenant=tenant, **filters)
        return [decode_operation(record) for (record,) in rows]

    if status in (None, "success"):  # the index by state omits successes
        return fetch_page("list_operations", any_state=int(status is None))
    states = [state for state in STATUS_BY_STATE if STATUS_BY_STATE[state] == status]
    pages = [fetch_page("list_operations_in_state", state=state) for state in states]
    return list(heapq.merge(*pages, key=lambda operation: operation.id))[:count]


def list_overdue_ids(transaction: Transaction) -> list[str]:
    return [operation_id for (operation_id,) in transaction.fetch_rows("list_overdue_ids", now=transaction.now)]


def list_backlog(
    transaction: Transaction, actions: Sequence[str], verifiable: Sequence[str] = ()
) -> list[tuple[str, str]]:
    """Return the id and state of each operation of `actions` that is approved, unknown or past its lease.

    The accepted operations of the tools in `verifiable` are included.
    """
    return transaction.fetch_rows("backlog", actions=actions, verifiable=verifiable, now=transaction.now)


def get_event_version(transaction: Transaction, operation: Operation) -> int:
    """Return the version of the last transition. Later versions differ only in leases and delivery records."""
    [(version,)] = transaction.fetch_rows("get_event_version", id=operation.id)
    if operation.events:
        version = max(version or 0, operation.events[-1][0])
    return min(int(version or operation.version), operation.version)  # a read may see a later commit's event


def has_transition_since(transaction: Transaction, operation: Operation, version: int) -> bool:
    """Return whether a reviewer who saw `version` has missed a transition. True for a version that never existed."""
    return version not in range(get_event_version(transaction, operation), operation.version + 1)


def list_events(transaction: Transaction, operation_id: str) -> list[Event]:
    return list_histories(transaction, [operation_id])[0]


def list_histories(transaction: Transaction, operation_ids: list[str]) -> list[list[Event]]:
    """Return the events of each operation, oldest first."""
    histories: dict[str, dict[int, Event]] = {operation_id: {} for operation_id in operation_ids}
    for operation_id, record, version, *columns in transaction.fetch_rows("list_events", ids=operation_ids):
        if record is None:
            histories[operation_id][version] = Event(*columns)
        else:
            histories[operation_id] |= {each[0]: Event(*each[1:], "", "") for each in _decode_events(record).events}
    return [[event for _, event in sorted(histories[operation_id].items())] for operation_id in operation_ids]


# Changing operations


def lock_operation(transaction: Transaction, operation_id: str) -> Operation:
    """Lock and return an operation. An expired lease or approval is recorded first. Raises `NoSuchOperation`."""
    transaction.acquire_locks([operation_id])
    operation = get_operation(transaction, operation_id)
    if not operation.is_overdue(transaction.now):
        return operation
    event, changes = _get_timeout_transition(operation)
    return apply_transition(transaction, operation, event, **changes)


def apply_timeouts(operation: Operation, now: float) -> Operation:
    """Return what `lock_operation` would return, without writing."""
    if not operation.is_overdue(now):
        return operation
    event, changes = _get_timeout_transition(operation)
    return replace(operation, state=TRANSITIONS[event][operation.state], due_at=None, **changes)


def _get_timeout_transition(operation: Operation) -> tuple[EventName, OperationChanges]:
    if operation.state == "running":
        return "lapse", {"errors": (LEASE_LAPSED,), "layer": "effect"}
    return "expire", {"errors": (APPROVAL_EXPIRED,), "layer": "authorization"}


def apply_transition(
    transaction: Transaction,
    before: Operation,
    event: EventName,
    actor: str = "",
    /,
    **changes: Unpack[OperationChanges],
) -> Operation:
    """Apply `event` and `changes` to a locked or new operation, append the event, and update its limit counters."""
    state, now = TRANSITIONS[event][before.state], transaction.now
    if state not in ("pending", "approved", "running"):
        changes["due_at"] = None
    if state != before.state:
        changes["settled_at"] = now if state in SETTLED_STATES else 0
        changes.setdefault("received_by", ())
    elif before.is_settled and not before.settled_at:
        changes["settled_at"] = before.updated_at  # format 5 has no `settled_at`
    codes = " ".join([error.code for error in changes.get("errors", ())]).replace("\0", "")
    is_inline = event in INLINE_EVENTS and not (actor or codes)
    if is_inline:
        changes["events"] = (*before.events, (before.version + 1, now, event, state))
    if before.state == "new":
        after = replace(before, state=state, version=1, created_at=now, updated_at=now, **changes)
        _insert_operation(transaction, after)
    else:
        after = replace(before, state=state, version=before.version + 1, updated_at=now, **changes)
        _compare_and_set(transaction, before, after)
    if not is_inline:
        row = {"id": after.id, "version": after.version, "event": event, "state": state, "actor": actor, "codes": codes}
        transaction.execute_query("insert_event", now=now, **row)
    if after.charges and _counts_towards_limits(before) != _counts_towards_limits(after):
        if _counts_towards_limits(after):
            reserve_usage(transaction, after)
        else:
            release_usage(transaction, after)
    return after


def update_operation(transaction: Transaction, before: Operation, **changes: Unpack[OperationChanges]) -> Operation:
    """Change fields of a locked operation, without an event."""
    after = replace(before, version=before.version + 1, **changes)
    _compare_and_set(transaction, before, after)
    return after


def _counts_towards_limits(operation: Operation) -> bool:
    return operation.attempt_count > 0 and not operation.has_no_effect


def _insert_operation(transaction: Transaction, operation: Operation) -> None:
    transaction.execute_query(
        "add_operation",
        id=operation.id,
        tenant=operation.tenant,
        principal=operation.principal,
        request=operation.request,
        action=operation.action,
        state=operation.state,
        now=transaction.now,
        due_at=operation.due_at,
        record=format_json(operation),
        running_key=operation.similarity_key if operation.state == "running" else "",
    )
    if entry := operation.similarity_entry:
        transaction.execute_query("set_key", name=entry, id=operation.id)


def _compare_and_set(transaction: Transaction, before: Operation, after: Operation) -> None:
    row_count = transaction.execute_query(
        "update_operation",
        id=before.id,
        version=before.version,
        state=after.state,
        updated_at=after.updated_at,
        due_at=after.due_at,
        pruned=int(after.pruned),
        record=format_json(after),
        running_key=after.similarity_key if after.state == "running" else "",
    )
    if not row_count:
        raise VersionConflict(f"{before.id} was changed by a writer that did not hold its lock.")
    if (old_entry := before.similarity_entry) != (new_entry := after.similarity_entry):
        if old_entry:
            transaction.execute_query("delete_key", name=old_entry, id=before.id)
        if new_entry:
            transaction.execute_query("set_key", name=new_entry, id=before.id)


def mark_delivered(transaction: Transaction, operation_ids: Iterable[str]) -> None:
    """Record that the requester has received the final outcomes of these operations. Unknown ids are ignored."""
    for operation in lock_existing(transaction, operation_ids):
        if operation.is_settled and (operation.undelivered or operation.unclaimed):
            apply_transition(transaction, operation, "tell", undelivered=False, unclaimed=False)
        elif operation.is_in_review and operation.proposal_undelivered:
            update_operation(transaction, operation, proposal_undelivered=False)


def mark_undelivered(transaction: Transaction, operation_ids: Iterable[str]) -> None:
    """Record that the requester has not received these outcomes, and that their run has stopped."""
    for operation in lock_existing(transaction, operation_ids):
        if operation.attempt_count:
            # A run that is resumed still has the outcomes that it had received before its delivery.
            received_by = operation.received_by if operation.undelivered else ()
            update_operation(transaction, operation, undelivered=True, receiver_alive_until=0, received_by=received_by)


def lock_existing(transaction: Transaction, operation_ids: Iterable[str]) -> Iterator[Operation]:
    for operation_id in sorted(set(operation_ids)):  # one lock order for all writers
        with suppress(NoSuchOperation):
            yield lock_operation(transaction, operation_id)


# Lookup keys


class SimilaritySearch(NamedTuple):
    """Selects the index entries under `prefix` that have these digests, or another digest of paths.

    It also selects the running operations of this `tenant`, `principal` and `action`, by the same digests.
    """

    prefix: str
    paths: str
    values: str
    excluded_suffix: str = ""
    tenant: str = ""
    principal: str = ""
    action: str = ""


def find_by_keys(
    transaction: Transaction, names: Sequence[str], search: SimilaritySearch, value_names: Sequence[str] = ()
) -> tuple[dict[str, Operation], list[Operation]]:
    """Return the operations that `names` point to, by name, and those that `search` selects.

    Only the operations at `value_names` are certain to have their `value`.
    """
    same_paths = search.prefix + search.paths
    rows = transaction.fetch_rows(
        "find_by_keys",
        names=names,
        prefix=search.prefix,
        same_paths=same_paths,
        same_values=same_paths + search.values,
        excluded_suffix=search.excluded_suffix,
        tenant=search.tenant,
        principal=search.principal,
        action=search.action,
    )
    if not rows:
        return {}, []
    # Several keys often point to one operation. A record is missing if pruning has yet to delete its keys.
    decoded = {record: decode_operation(record) for name, record in rows if record and name in value_names}
    decoded |= {record: _decode_without_value(record) for record in {row[1] for row in rows} - {None, *decoded}}
    by_name = {name: decoded[record] for name, record in rows if record and name}
    return by_name, [decoded[record] for name, record in rows if record and not name]


def list_later_writes(transaction: Transaction, earlier: Operation) -> list[Operation]:
    """Return the principal's operations after `earlier`, without values, except those of its tool in its request."""
    filters = {name: getattr(earlier, name) for name in ("id", "tenant", "principal", "request", "action")}
    return [_decode_without_value(record) for (record,) in transaction.fetch_rows("list_later_writes", **filters)]


def get_key_versions(transaction: Transaction, names: Sequence[str]) -> set[tuple[str, str, int]]:
    """Return the name, the operation id and the operation's version for each of `names` that exists."""
    return set(transaction.fetch_rows("get_key_versions", names=names))


def set_keys(transaction: Transaction, entries: Iterable[tuple[str, str]]) -> None:
    """Point each name in `entries` at the operation id beside it."""
    names_by_id: dict[str, list[str]] = {}
    for name, operation_id in dict(entries).items():
        names_by_id.setdefault(operation_id, []).append(name)
    for operation_id, names in names_by_id.items():
        transaction.execute_query("set_keys", names=names, id=operation_id)


# Atomic batches


def get_batch(transaction: Transaction, batch_id: str) -> Batch:
    batch = _decode_batch(transaction.fetch_rows("get_batch", id=batch_id)[0][0])
    if batch.state != "forward":
        return batch
    reads = dict(_decode_read(record) for (record,) in transaction.fetch_rows("list_batch_reads", batch_id=batch_id))
    return replace(batch, steps=tuple(reads.get(index, step) for index, step in enumerate(batch.steps)))


def lock_batch(transaction: Transaction, batch_id: str) -> Batch:
    transaction.acquire_locks([batch_id])
    return get_batch(transaction, batch_id)


def find_batch_in_request(transaction: Transaction, fingerprint: str, request: str) -> Batch | None:
    rows = transaction.fetch_rows("find_batch_in_request", fingerprint=fingerprint, request=request)
    return get_batch(transaction, _decode_batch(rows[0][0]).id) if rows else None  # the row may be an alias


def find_undelivered_batch(transaction: Transaction, fingerprint: str) -> Batch | None:
    rows = transaction.fetch_rows("find_undelivered_batch", fingerprint=fingerprint)
    return get_batch(transaction, _decode_batch(rows[0][0]).id) if rows else None


def list_open_batches(transaction: Transaction) -> list[Batch]:
    return [get_batch(transaction, batch_id) for (batch_id,) in transaction.fetch_rows("list_open_batch_ids")]


def save_batch(transaction: Transaction, batch: Batch) -> Batch:
    _save_batch_row(transaction, batch.id, batch)
    transaction.execute_query("delete_batch_reads", batch_id=batch.id)  # `get_batch` has merged them into `batch`
    return batch


def save_read(transaction: Transaction, batch_id: str, index: int, step: ReadStep) -> ReadStep:
    """Record the result of the read at `index`, and return the first result that any process has recorded for it.

    While the batch runs each result has a row of its own, since rewriting the batch for each would be quadratic.
    """
    transaction.acquire_locks([batch_id])
    if transaction.fetch_rows("get_batch_state", id=batch_id) != [("forward",)]:  # another process has ended it
        recorded = get_batch(transaction, batch_id).steps[index]
        return recorded if isinstance(recorded, ReadStep) and recorded.done else step
    row_id = f"read_{batch_id}_{index}"
    transaction.execute_query("insert_batch_read", id=row_id, batch_id=batch_id, record=format_json((index, step)))
    return _decode_read(transaction.fetch_rows("get_batch", id=row_id)[0][0])[1]


def save_batch_alias(transaction: Transaction, batch: Batch, request: str) -> None:
    """Make `batch` a batch of `request` too, so that sending it there again is a replay."""
    alias = replace(batch, steps=(), request=request, state="done", undelivered=False)
    _save_batch_row(transaction, f"{batch.id} {request}", alias)


def _save_batch_row(transaction: Transaction, row_id: str, batch: Batch) -> None:
    transaction.execute_query(
        "save_batch",
        id=row_id,
        fingerprint=batch.fingerprint,
        request=batch.request,
        state=batch.state,
        undelivered=int(batch.undelivered),
        record=format_json(batch),
    )
