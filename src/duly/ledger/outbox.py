"""The delivery state of notifications: one row for each operation and receiver, which holds no user data."""

from collections.abc import Sequence
from typing import NamedTuple

from duly.ledger.driver import Transaction
from duly.ledger.operations import NoSuchOperation, Operation, lock_operation


class Notification(NamedTuple):
    """One attempt to tell `receiver` that `operation` became pending or unknown at `version`, at the time `at`."""

    operation: Operation
    receiver: str
    version: int
    at: float
    attempt_count: int

    @property
    def id(self) -> str:
        """The same for every attempt, from any process."""
        return f"msg_{self.operation.id.removeprefix('op_')}_{self.version}"


def list_due(
    receiver: str, states: Sequence[str], actions: Sequence[str], ignores_backoff: bool, transaction: Transaction
) -> list[str]:
    """Return the ids of the operations whose notification `receiver` has not accepted, and nobody is sending."""
    rows = transaction.fetch_rows(
        "list_due_notifications",
        receiver=receiver,
        states=list(states),
        actions=list(actions),
        ignores_backoff=int(ignores_backoff),
        now=transaction.now,
    )
    return [operation_id for (operation_id,) in rows]


def claim(
    receiver: str,
    states: Sequence[str],
    operation_id: str,
    lease_seconds: float,
    ignores_backoff: bool,
    transaction: Transaction,
) -> Notification | None:
    """Take the lease on an operation's notification. Returns None if it is not due."""
    try:
        operation = lock_operation(transaction, operation_id)
    except NoSuchOperation:
        return None
    if operation.state not in states:
        return None
    [(version, at)] = transaction.fetch_rows("get_notified_event", id=operation_id)
    rows = transaction.fetch_rows(
        "claim_notification",
        id=operation_id,
        receiver=receiver,
        version=version,
        now=transaction.now,
        lease_expiry=transaction.now + lease_seconds,
        ignores_backoff=int(ignores_backoff),
    )
    return Notification(operation, receiver, version, at, rows[0][0]) if rows else None


def renew_lease(notification: Notification, lease_seconds: float, transaction: Transaction) -> None:
    transaction.execute_query("renew_notification", **_get_key(notification), due_at=transaction.now + lease_seconds)


def record_attempt(notification: Notification, retry_delay: float | None, transaction: Transaction) -> None:
    """Record that the notification was accepted, if `retry_delay` is None, or else when it is next due."""
    state, due_at = "accepted" if retry_delay is None else "failed", transaction.now + (retry_delay or 0)
    transaction.execute_query("finish_notification", **_get_key(notification), state=state, due_at=due_at)


def _get_key(notification: Notification) -> dict[str, object]:
    operation, receiver, version, _, attempt_count = notification
    return {"id": operation.id, "receiver": receiver, "version": version, "attempt_count": attempt_count}
