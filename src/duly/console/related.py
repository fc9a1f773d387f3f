"""The writes that a reviewer must know of: the one that blocks an operation, and later ones to its resources."""

from contextlib import suppress

from duly.core import Rejected
from duly.ledger import Transaction, operations
from duly.ledger.limits import normalize_text
from duly.ledger.operations import Operation
from duly.ledger.search import Cursor, OperationFilter, ScanWindow
from duly.runtime.calls import ToolRegistry
from duly.runtime.fingerprints import compute_digest
from duly.runtime.idempotency import LedgerSnapshot, LookupKeys, Reject, detect_stored_conflict

LATER_WRITES_WINDOW_SIZE = 200


def list_last_writes(transaction: Transaction, operation: Operation) -> list[Operation]:
    """Return the last write that started on each declared resource of `operation`, unless that is `operation`."""
    if operation.resources == (f"{operation.action} for {operation.principal}",):  # the tool declares none
        return []
    keys = [compute_digest(operation.tenant, normalize_text(name)) for name in operation.resources]
    ids = {operation_id for _, operation_id, _ in operations.get_key_versions(transaction, keys)} - {operation.id}
    return [
        operations.apply_timeouts(operations.get_operation(transaction, operation_id), transaction.now)
        for operation_id in sorted(ids)
    ]


def find_blocker(
    transaction: Transaction, registry: ToolRegistry, operation: Operation, last_writes: list[Operation]
) -> Operation | None:
    """Return the unknown write that keeps `operation` from running.

    Without the tool, only `last_writes` are considered: similarity to other calls depends on the tool's schema.
    """
    if tool := registry.find_tool(operation):
        with suppress(Rejected):  # its arguments no longer fit the tool
            snapshot = LedgerSnapshot(LookupKeys(registry.restore_call(operation, tool)), transaction)
            conflict = detect_stored_conflict(snapshot, operation)
            message = conflict.problem.message if isinstance(conflict, Reject) else ""
            return next((each for each in (*snapshot.by_key.values(), *snapshot.similar) if each.id in message), None)
    return next((each for each in last_writes if each.state == "unknown" and not each.idempotent), None)


def list_later_writes(transaction: Transaction, operation: Operation, last_writes: list[Operation]) -> list[Operation]:
    """Return writes to the resources of `operation` that started after it was proposed, newest first.

    The last write to each resource is always found. Resources have no index, so the others are looked for among the
    `LATER_WRITES_WINDOW_SIZE` operations of the tenant that precede it.
    """
    found = {each.id: each for each in last_writes if each.first_sent_at >= operation.created_at}
    if not found:
        return []
    names, before = set(map(normalize_text, operation.resources)), max(map(Cursor.from_operation, found.values()))
    for other in ScanWindow(transaction, OperationFilter(tenant=operation.tenant), before, LATER_WRITES_WINDOW_SIZE):
        is_later = other.first_sent_at >= operation.created_at and other.id != operation.id
        if is_later and not names.isdisjoint(map(normalize_text, other.resources)):
            found.setdefault(other.id, other)
    return sorted(found.values(), key=lambda each: each.first_sent_at, reverse=True)
