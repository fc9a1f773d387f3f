"""Listing and counting one tenant's operations and decisions, at a cost that does not grow with the ledger."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from duly.ledger.decisions import DecisionCount, DecisionRecord, decode_decision_row
from duly.ledger.driver import Transaction
from duly.ledger.operations import Operation, State, decode_operation

REVIEW_STATES: tuple[State, ...] = ("pending", "approved", "unknown")  # an approved write may be blocked, and expire
LATE_CHANGE_SECONDS = 30  # must equal the constant in the index duly_operations_changed_late
FIRST_BATCH_ROWS = 32  # enough for one page
LATER_BATCH_ROWS = 512  # a search that needs a second batch often needs many
MAX_DECISION_ID = "z"  # sorts after the prefix "dec" in any collation

type StateCounts = Counter[tuple[str, State]]  # by tool name and state


class Cursor(NamedTuple):
    """A position in the order of creation."""

    created_at: float
    id: str = ""

    @classmethod
    def from_operation(cls, operation: Operation) -> Cursor:
        return cls(operation.created_at, operation.id)


MIN_CURSOR, MAX_CURSOR = Cursor(0.0), Cursor(1e11)


@dataclass(frozen=True, kw_only=True)
class OperationFilter:
    """Conditions on a tenant's operations. The default of each attribute matches all.

    Attributes:
        states: The operation is in one of these states.
        pattern: A LIKE pattern for the stored record in lower case.
        start: The operation was created at or after this time.
    """

    tenant: str
    principal: str | None = None
    request: str | None = None
    action: str | None = None
    states: tuple[State, ...] = ()
    pattern: str = ""
    start: float = MIN_CURSOR.created_at


class ScanWindow:
    """Iterates over matching operations, newest first, within a bounded range of an index.

    Args:
        transaction: The transaction to read in.
        operation_filter: The conditions to match.
        before: The exclusive upper bound of the window.
        size: The approximate number of index entries to scan for each state.

    Attributes:
        next_cursor: The upper bound of the next window, or None if this window is the last.
    """

    def __init__(self, transaction: Transaction, operation_filter: OperationFilter, before: Cursor, size: int) -> None:
        self._transaction, self._before = transaction, before
        self._parameters = asdict(operation_filter)
        self._states: tuple[State | None, ...] = self._parameters.pop("states") or (None,)
        bounds = [
            created_at
            for state in self._states
            if state != "running"  # there are few of these, so they need no bound
            for (created_at,) in transaction.fetch_rows(
                f"{_get_scan_query(state)}_bound", state=state, size=size, **self._parameters, **before._asdict()
            )
            if created_at > operation_filter.start
        ]
        self.next_cursor = Cursor(max(bounds)) if bounds else None
        self._parameters["start"] = max(bounds, default=operation_filter.start)

    def __iter__(self) -> Iterator[Operation]:
        return iter(heapq.merge(*map(self._scan_state, self._states), key=Cursor.from_operation, reverse=True))

    def _scan_state(self, state: State | None) -> Iterator[Operation]:
        query, before, limit = _get_scan_query(state), self._before, FIRST_BATCH_ROWS
        while True:
            rows = self._transaction.fetch_rows(query, state=state, limit=limit, **self._parameters, **before._asdict())
            for (record,) in rows:
                yield (operation := decode_operation(record))
            if len(rows) < limit:
                return
            before, limit = Cursor.from_operation(operation), LATER_BATCH_ROWS


def _get_scan_query(state: State | None) -> str:
    """Return the query whose index covers `state`."""
    if state == "running":
        return "scan_running"
    return "scan_tenant" if state in (None, "success") else "scan_state"


def list_awaiting_review(
    transaction: Transaction, tenant: str, principal: str | None, after: Cursor, limit: int
) -> list[Operation]:
    """Return up to `limit` operations in `REVIEW_STATES` after `after`, oldest first. `principal=None` is anyone."""
    parameters = {"tenant": tenant, "principal": principal, "limit": limit, **after._asdict()}
    query = "list_in_state" if principal is None else "list_in_state_by_principal"
    rows = (row for state in REVIEW_STATES for row in transaction.fetch_rows(query, state=state, **parameters))
    return sorted((decode_operation(record) for (record,) in rows), key=Cursor.from_operation)[:limit]


def count_awaiting_review(transaction: Transaction, tenant: str, principal: str | None, limit: int) -> int:
    """Count the operations in `REVIEW_STATES`, up to `limit`. `principal=None` is anyone."""
    parameters = {"tenant": tenant, "principal": principal, "limit": limit}
    query = "count_in_state" if principal is None else "count_in_state_by_principal"
    return min(limit, sum(transaction.fetch_rows(query, state=state, **parameters)[0][0] for state in REVIEW_STATES))


def list_recent_actions(transaction: Transaction, tenant: str, principal: str | None, limit: int) -> set[str]:
    """Return the tools that `principal`, or anyone if None, called in the tenant's newest `limit` operations."""
    rows = transaction.fetch_rows("list_recent_actions", tenant=tenant, principal=principal, limit=limit)
    return {action for (action,) in rows}


def iter_tenants(transaction: Transaction, after: str = "") -> Iterator[str]:
    """Yield the names of the tenants that sort after `after`, in order."""
    while rows := transaction.fetch_rows("get_next_tenant", after=after):
        yield (after := rows[0][0])


def count_operations(transaction: Transaction, tenant: str, start: float, end: float) -> StateCounts:
    """Count the unpruned operations created in [`start`, `end`). The cost is linear in their number."""
    if start >= end:
        return Counter()
    rows = transaction.fetch_rows("count_created_between", tenant=tenant, start=float(start), end=float(end))
    return Counter({(action, state): count for action, state, count in rows})


def list_late_changes(transaction: Transaction, tenant: str, since: float) -> list[float]:
    """Return `created_at` of each operation updated after `since`, and over `LATE_CHANGE_SECONDS` after creation."""
    return [created_at for (created_at,) in transaction.fetch_rows("list_late_changes", tenant=tenant, since=since)]


def get_prune_count(transaction: Transaction) -> int:
    """Return a number that changes whenever an operation is pruned."""
    return int(transaction.fetch_rows("prune_count")[0][0])


def scan_decisions(
    transaction: Transaction,
    tenant: str,
    *,
    before: str,
    size: int,
    limit: int,
    observed: bool | None,
    **filters: str | None,
) -> tuple[list[DecisionRecord], str | None]:
    """Return up to `limit` decisions below the id `before`, newest first, and the `before` of the next page, if any.

    At most `size` enforced and `size` observed rows are scanned. `filters` are `principal`, `action` and `code`.
    """
    flags, before = (0, 1) if observed is None else (int(observed),), before or MAX_DECISION_ID
    start = max(_get_decision_bound(transaction, tenant, flag, before, size) for flag in flags)
    parameters = {"tenant": tenant, "before": before, "start": start, "limit": limit + 1, **filters}
    rows = (row for flag in flags for row in transaction.fetch_rows("scan_decisions", observed=flag, **parameters))
    records = sorted((decode_decision_row(*row) for row in rows), key=lambda record: record.id, reverse=True)
    return records[:limit], records[limit - 1].id if len(records) > limit else start or None


def count_observed_decisions(
    transaction: Transaction, tenant: str, principal: str | None, size: int
) -> tuple[list[DecisionCount], bool]:
    """Count the calls in the newest `size` observed rows by tool and code. Also returns whether older rows exist."""
    after = _get_decision_bound(transaction, tenant, 1, MAX_DECISION_ID, size)
    rows = transaction.fetch_rows("count_observed_decisions", tenant=tenant, principal=principal, after=after)
    return [DecisionCount(action, code, verdict, True, int(total)) for action, code, verdict, total in rows], bool(
        after
    )


def _get_decision_bound(transaction: Transaction, tenant: str, observed: int, before: str, size: int) -> str:
    """Return the id that has `size` rows between it and `before`, or "" if there is none."""
    rows = transaction.fetch_rows("scan_decisions_bound", tenant=tenant, observed=observed, before=before, size=size)
    return str(rows[0][0]) if rows else ""
