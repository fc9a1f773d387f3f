"""Pauses, which stop the writes of a tool, a tenant or the whole ledger, and the record of who set and lifted them."""

from typing import Literal, NamedTuple

from duly.ledger.driver import Transaction


class Pause(NamedTuple):
    """A pause that is in force.

    Attributes:
        tool: The paused tool's name, or None for all tools.
        tenant: The paused tenant, or None for all tenants.
        by: Who set it.
        at: When it was set, in seconds since the epoch.
        reason: Text for operators. It is never sent to a model.
    """

    tool: str | None
    tenant: str | None
    by: str
    at: float
    reason: str


class PauseEvent(NamedTuple):
    at: float
    event: Literal["pause", "unpause"]
    tool: str | None
    tenant: str | None
    by: str
    reason: str


def is_paused(transaction: Transaction, tool: str, tenant: str) -> bool:
    return transaction.may_have_pauses and bool(transaction.fetch_rows("find_pause", tool=tool, tenant=tenant))


def has_writes(tool: str, transaction: Transaction) -> bool:
    """Return whether the ledger has an operation of `tool`. It may read every operation."""
    return bool(transaction.fetch_rows("find_write_of_tool", tool=tool))


def list_pauses(transaction: Transaction, tenant: str | None = None) -> list[Pause]:
    """Return the pauses in force, or those that apply to `tenant`, oldest first."""
    return [Pause(*row) for row in transaction.fetch_rows("list_pauses", tenant=tenant)]


def list_pause_events(transaction: Transaction, tenant: str | None = None, count: int = 100) -> list[PauseEvent]:
    """Return the last `count` changes, or those that applied to `tenant`, newest first."""
    return [PauseEvent(*row) for row in transaction.fetch_rows("list_pause_events", tenant=tenant, count=count)]


def add_pause(transaction: Transaction, tool: str | None, tenant: str | None, by: str, reason: str = "") -> bool:
    """Set a pause. Returns False if one for exactly this `tool` and `tenant` is already in force."""
    return _record_change(transaction, "pause", tool, tenant, by, reason)


def remove_pause(transaction: Transaction, tool: str | None, tenant: str | None, by: str) -> bool:
    """Lift the pause for exactly this `tool` and `tenant`. Returns False if there is none."""
    return _record_change(transaction, "unpause", tool, tenant, by, "")


def _record_change(
    transaction: Transaction, event: str, tool: str | None, tenant: str | None, by: str, reason: str
) -> bool:
    transaction.acquire_locks(["pauses"])
    values = {"tool": tool or "", "tenant": tenant or "", "actor": by, "now": transaction.now}
    values["reason"] = reason.replace("\0", "")
    has_changed = bool(transaction.execute_query("insert_pause" if event == "pause" else "delete_pause", **values))
    if has_changed:
        transaction.execute_query("insert_pause_event", event=event, **values)
    return has_changed
