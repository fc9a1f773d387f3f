"""Storage of agent runs: their leases and entries, and the tickets and subscriptions of runs on a fleet.

An entry's content is opaque here. A fleet's data is kept in the ledger so that only a run's id goes to Temporal.
"""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Literal, NamedTuple

from duly.core import Principal, Problem, Rejected
from duly.core.serialization import decode_json, encode_json, format_json
from duly.ledger.driver import Transaction
from duly.ledger.operations import get_operation

# The state of the conversation only: each write's status is in its operation. A `running` run without a lease was
# interrupted. An `asking` run needs an answer, and a `waiting` run only an approval.
type StoredState = Literal["running", "asking", "waiting", "answered", "stopped"]


class NoSuchRun(Rejected, LookupError):
    """The run does not exist or is another principal's. The two cases are deliberately indistinguishable."""

    def __init__(self, run_id: str) -> None:
        message = (
            f"This principal has no run {run_id!r:.80} in this ledger. Only the principal who started a run may resume "
            "it, and a run that neither wrote nor waited is not stored."
        )
        super().__init__("authorization", [Problem("unknown_run", message)])
        self.args = (run_id,)  # pickle and copy call the constructor with `args`


class StoredRun(NamedTuple):
    id: str
    tenant: str
    principal: str
    request: str
    agent: str
    state: StoredState
    version: int
    created_at: float
    updated_at: float
    leased_until: float


def get_run_id(tenant: str, principal: str, request: str) -> str:
    """Derive the id from the request, which has one run, so that an operation identifies the run that made it."""
    return "run_" + blake2b(encode_json((tenant, principal, request)), digest_size=16).hexdigest()


def get_run(transaction: Transaction, run_id: str) -> StoredRun | None:
    rows = run_id.isprintable() and transaction.fetch_rows("get_run", id=run_id)
    return StoredRun(*rows[0]) if rows else None


def get_run_by_request(transaction: Transaction, tenant: str, principal: str, request: str) -> StoredRun | None:
    return get_run(transaction, get_run_id(tenant, principal, request))


def list_runs(
    transaction: Transaction, state: StoredState, after: str = "", count: int = 100, tenant: str | None = None
) -> list[StoredRun]:
    """Return up to `count` runs in `state` whose id follows `after`, ordered by id."""
    rows = transaction.fetch_rows("list_runs", state=state, after=after, count=count, tenant=tenant)
    return [StoredRun(*row) for row in rows]


def list_entries(transaction: Transaction, run: StoredRun) -> list[str]:
    return [entry for (entry,) in transaction.fetch_rows("list_run_entries", id=run.id, version=run.version)]


def insert_run(transaction: Transaction, principal: Principal, request: str, agent: str, holder: str) -> None:
    """Insert a run, unless `request` has one. That one has another holder, so `append_entry` then fails."""
    caller = {"tenant": principal.tenant, "principal": principal.id, "request": request}
    transaction.execute_query(
        "insert_run", id=get_run_id(**caller), agent=agent, holder=holder, now=transaction.now, **caller
    )


def acquire_lease(transaction: Transaction, run_id: str, holder: str, version: int, lease: float) -> bool:
    """Lease a run for `lease` seconds, if it is still at `version` and has no current lease."""
    now = transaction.now
    return bool(
        transaction.execute_query(
            "acquire_run_lease", id=run_id, holder=holder, version=version, now=now, until=now + lease
        )
    )


def update_lease(transaction: Transaction, run_id: str, holder: str, lease: float | None) -> None:
    """Renew a run's lease for `lease` seconds, or release it if `lease` is None."""
    transaction.execute_query("update_run_lease", id=run_id, holder=holder, until=get_expiry(transaction, lease))


def append_entry(
    transaction: Transaction,
    run_id: str,
    holder: str,
    version: int,
    state: StoredState,
    entry: str,
    lease: float | None,
) -> bool:
    """Append the entry after `version`, and update the lease as `update_lease` does. False if the lease was lost."""
    now, until = transaction.now, get_expiry(transaction, lease)
    if not transaction.execute_query(
        "advance_run", id=run_id, holder=holder, version=version, state=state, now=now, until=until
    ):
        return False
    transaction.execute_query("insert_run_entry", id=run_id, version=version + 1, entry=entry)
    return True


def get_expiry(transaction: Transaction, lease: float | None) -> float:
    return 0.0 if lease is None else transaction.now + lease


def set_waits(transaction: Transaction, run_id: str, principal: Principal, operation_ids: Iterable[str]) -> None:
    """Replace the pending operations that a run waits for, and the scopes that it will be resumed with."""
    transaction.execute_query("delete_run_waits", id=run_id)
    scopes = format_json(sorted(principal.scopes))
    for operation_id in operation_ids:
        transaction.execute_query("insert_run_wait", id=run_id, operation_id=operation_id, scopes=scopes)


def list_ready_runs(transaction: Transaction, agent: str, actions: list[str]) -> dict[str, Principal]:
    """Map each unleased run of `agent` that waits for a decided call of one of `actions` to its principal."""
    principals = {}
    rows = transaction.fetch_rows("list_ready_runs", agent=agent, actions=actions, now=transaction.now)
    for run_id, operation_id, scopes in rows:
        requester = get_operation(transaction, operation_id).requester
        principals[run_id] = Principal(requester.id, requester.tenant, decode_json(scopes)) if scopes else requester
    return principals


class FleetRun(NamedTuple):
    """A run on a fleet. Each request to execute it gets the next ticket, and a worker serves the latest."""

    principal: Principal
    state: StoredState
    requested_ticket: int
    served_ticket: int
    error: str | None

    @property
    def has_ended(self) -> bool:
        return self.state in ("answered", "stopped")


class WakeEvent(NamedTuple):
    """The operation or run `subject`, to which the run `run_id` subscribes, has reached `version`."""

    run_id: str
    subject: str
    version: int


def request_execution(transaction: Transaction, run_id: str, principal: Principal) -> int:
    """Request that a worker execute a stored run with the scopes of `principal`, and return the ticket."""
    [(ticket,)] = transaction.fetch_rows(
        "request_fleet_execution", id=run_id, scopes=format_json(sorted(principal.scopes))
    )
    return int(ticket)


def get_fleet_run(transaction: Transaction, run_id: str) -> FleetRun | None:
    if not (rows := transaction.fetch_rows("get_fleet_run", id=run_id)):
        return None
    tenant, principal, scopes, *progress = rows[0]
    return FleetRun(Principal(principal, tenant, decode_json(scopes)), *progress)


def checkpoint_run(
    transaction: Transaction,
    run_id: str,
    ticket: int,
    queue: str,
    subscriptions: Mapping[str, int],
    error: str | None = None,
) -> None:
    """Record that `ticket` was served, and replace the run's `subscriptions`.

    Each maps a subject to the version after which it wakes the run. An acknowledged version is never lowered.
    """
    transaction.execute_query("serve_fleet_ticket", id=run_id, ticket=ticket, error=error)
    transaction.execute_query("delete_fleet_subscriptions", id=run_id, kept=list(subscriptions))
    for subject, version in subscriptions.items():
        transaction.execute_query(
            "upsert_fleet_subscription", run_id=run_id, subject=subject, queue=queue, version=version
        )


def list_wake_events(transaction: Transaction, queue: str, count: int) -> list[WakeEvent]:
    rows = transaction.fetch_rows("list_wake_events", queue=queue, now=transaction.now, count=count)
    return [WakeEvent(*row) for row in rows]


def acknowledge_wake_events(transaction: Transaction, events: Iterable[WakeEvent]) -> None:
    transaction.execute_many("acknowledge_wake_event", [event._asdict() for event in sorted(events)])


def prune(transaction: Transaction, older_than: float, count: int = 500) -> int:
    """Delete up to `count` runs that ended more than `older_than` seconds ago, and return how many."""
    ids = [run_id for (run_id,) in transaction.fetch_rows("old_runs", cutoff=transaction.now - older_than, count=count)]
    if ids:
        transaction.execute_query("drop_run_entries", ids=ids)
        transaction.execute_query("drop_runs", ids=ids)
    return len(ids)
