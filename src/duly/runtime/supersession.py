"""A confirmation that waits is rejected when its requester proposes a different call in another request.

Otherwise a later "yes" could confirm the call that the requester has corrected. Each waiting confirmation has an index
entry under each of its `waiting_keys`. That key itself tells a new call that there may be entries, so a resource
that has never had a confirmation costs no query.
"""

from duly.core import Problem
from duly.ledger import Transaction
from duly.ledger.operations import Operation, apply_transition, get_key_versions, lock_operation, set_keys
from duly.runtime.fingerprints import compute_digest
from duly.runtime.idempotency import LedgerSnapshot

SUPERSEDED = Problem("superseded", "The requester has proposed a different call since, so this one will not run.")


def supersede_confirmations(transaction: Transaction, snapshot: LedgerSnapshot) -> None:
    """Reject the confirmations that the snapshot's call replaces. The call's resources must be locked."""
    keys = snapshot.keys
    if (holder := snapshot.by_key.get(keys.unique_key)) and keys.supersedes(holder):
        _reject_if_superseded(transaction, snapshot, lock_operation(transaction, holder.id))
    for prefix in filter(snapshot.by_key.__contains__, keys.waiting_keys):
        rows = transaction.fetch_rows("list_confirmation_entries", prefix=prefix, own_prefix=prefix + keys.request)
        for name, operation_id in rows:
            operation = lock_operation(transaction, operation_id)
            if not _was_repeated(transaction, snapshot, operation):
                operation = _reject_if_superseded(transaction, snapshot, operation)
            if not operation.awaits_confirmation:
                transaction.execute_query("delete_key", name=name, id=operation_id)


def _was_repeated(transaction: Transaction, snapshot: LedgerSnapshot, operation: Operation) -> bool:
    """Return whether the snapshot's request has proposed `operation` too, and so means both calls."""
    names = [f"{snapshot.keys.request}={digest}" for digest in operation.digests]
    return any(operation_id == operation.id for _, operation_id, _ in get_key_versions(transaction, names))


def _reject_if_superseded(transaction: Transaction, snapshot: LedgerSnapshot, operation: Operation) -> Operation:
    if not snapshot.keys.supersedes(operation):
        return operation
    return apply_transition(
        transaction, operation, "refuse", operation.principal, errors=(SUPERSEDED,), layer="authorization"
    )


def index_confirmation(transaction: Transaction, snapshot: LedgerSnapshot, operation: Operation) -> None:
    """Let later calls find `operation`, which has started to wait for its requester."""
    prefixes = snapshot.keys.waiting_keys
    suffix = snapshot.keys.request + compute_digest(operation.id)
    set_keys(transaction, [(name, operation.id) for prefix in prefixes for name in (prefix, prefix + suffix)])
