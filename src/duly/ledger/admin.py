"""Administration of a ledger: pruning old records, and the tool definitions that a gateway has pinned."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched
from typing import Any, NamedTuple

from msgspec.structs import replace

from duly.concurrency import IOBackend
from duly.core import Problem
from duly.core.serialization import decode_json, format_json
from duly.ledger import decisions, operations, runs
from duly.ledger.conversations import delete_idle_conversations
from duly.ledger.driver import Transaction
from duly.ledger.ledger import Ledger
from duly.ledger.operations import Batch, Operation, ReadStep, get_batch, lock_batch, save_batch

PAGE_SIZE = 500  # records for each transaction, so that other writers are never blocked for long
RECEIPT_RETENTION_SECONDS = 86_400
MIN_SUSPENDED_RUN_AGE_SECONDS = 86_400  # a run that waits for a person is not considered abandoned sooner


class PruneCounts(NamedTuple):
    operations: int
    runs: int


async def prune_ledger(io: IOBackend, ledger: Ledger, older_than: float, *, forget: bool = False) -> PruneCounts:
    """Delete the contents and events of old operations. An unlisted tombstone of each keeps a retry a replay.

    Conversations with no turn in `older_than` seconds are deleted too.

    Args:
        io: The I/O backend.
        ledger: The ledger to prune.
        older_than: The minimum number of seconds since an operation became final, or since a run last changed.
        forget: Whether requests of that age are never sent again. Their agent runs and tombstones are then deleted
            too, except the tombstones of `once_per` identities, atomic batches and undelivered outcomes.

    Returns:
        The numbers of operations and of runs pruned.

    Raises:
        LedgerError: The ledger cannot be used. Pages that were already pruned stay pruned.
    """
    # A stored run keeps the tombstones of its operations, and an unpruned operation keeps its suspended run.
    run_count = await _prune_runs(io, ledger, older_than) if forget else 0
    operation_count = await prune_operations(io, ledger, older_than, forget=forget)
    run_count += await _prune_runs(io, ledger, older_than) if forget else 0
    await _prune_conversations(io, ledger, older_than)
    return PruneCounts(operation_count, run_count)


async def prune_operations(io: IOBackend, ledger: Ledger, older_than: float, *, forget: bool = False) -> int:
    """Do the part of `prune_ledger` that leaves runs unchanged, and return the number of operations pruned."""
    pruned_count, after = 0, ""
    while True:
        page_count, after = await ledger.write(io, partial(_prune_operation_page, after, older_than, forget))
        pruned_count += page_count
        if not after:
            break
    while after := await ledger.write(io, partial(_prune_batch_page, after, older_than, forget)):
        pass
    while await ledger.write(io, partial(decisions.delete_old_decisions, older_than, PAGE_SIZE)):
        pass
    await ledger.write(io, partial(_delete_expired_rows, older_than))
    return pruned_count


def _prune_operation_page(after: str, older_than: float, forget: bool, transaction: Transaction) -> tuple[int, str]:
    """Return the number of operations pruned, and the last id read, which is empty after the last page."""
    parameters = {"after": after, "cutoff": transaction.now - older_than, "pruned": int(forget), "count": PAGE_SIZE}
    ids = [operation_id for (operation_id,) in transaction.fetch_rows("list_old_operations", **parameters)]
    load_batch = cache(partial(get_batch, transaction))
    pruned_count = 0
    for operation_id in ids:
        operation = operations.lock_operation(transaction, operation_id)  # records the expiry of an approval
        if _is_in_use(operation, load_batch, transaction.now, forget):
            continue
        transaction.execute_query("delete_events", id=operation.id)
        if forget and not _requires_tombstone(transaction, operation):
            transaction.execute_query("delete_operation", id=operation.id)
            pruned_count += 1
        elif not operation.pruned:
            _replace_with_tombstone(transaction, operation)
            pruned_count += 1
    if pruned_count:
        transaction.execute_query("increase_prune_count", count=pruned_count)
    return pruned_count, ids[-1] if ids else ""


def _is_in_use(operation: Operation, get_batch: Callable[[str], Batch], now: float, forget: bool) -> bool:
    if not operation.is_settled or (operation.in_flight and operation.alive_until > now):
        return True
    # The writes of an interrupted run can stay undelivered forever, so `forget` does not wait for their delivery.
    if operation.undelivered and (not forget or operation.receiver_alive_until > now):
        return True
    return operation.batch is not None and _is_batch_in_use(get_batch(operation.batch), forget)


def _is_batch_in_use(batch: Batch, forget: bool) -> bool:
    return batch.state != "done" or (batch.undelivered and not forget)


def _requires_tombstone(transaction: Transaction, operation: Operation) -> bool:
    if (
        (operation.once and not operation.has_no_effect)
        or operation.batch
        or operation.is_referenced
        or operation.undelivered
    ):
        return True
    # Resuming a run reads each of its operations.
    return runs.get_run_by_request(transaction, operation.tenant, operation.principal, operation.request) is not None


def _replace_with_tombstone(transaction: Transaction, operation: Operation) -> None:
    """Keep only the fields that duplicate detection reads."""
    operations.update_operation(
        transaction,
        operation,
        pruned=True,
        events=(),
        arguments={},
        proposed=None,
        edits={},
        original_arguments=None,
        editors={},
        entered_decimals={},
        quorums=(),
        approvers=(),
        preview=None,
        preview_types=None,
        previewed_edits={},
        resources=(),
        facts={},
        fact_types={},
        messages=(),
        value=None,
        reference="",
        undone_value=None,
        evidence=None,
        partial=bool(operation.partial) or None,
        errors=_redact_errors(operation.errors),
    )


def _redact_errors(errors: Iterable[Problem]) -> tuple[Problem, ...]:
    """Keep only the codes, because a message can quote the arguments."""
    return tuple(Problem(error.code, "The details were pruned.") for error in errors)


def _prune_batch_page(after: str, older_than: float, forget: bool, transaction: Transaction) -> str:
    """Delete the contents of the reads in old atomic batches. Return the last id read, or "" after the last page."""
    before = f"batch_{max(0, int((transaction.now - older_than) * 1e6)):013x}"  # an id starts with its creation time
    ids = [id for (id,) in transaction.fetch_rows("list_old_batches", after=after, before=before, count=PAGE_SIZE)]
    for batch in (lock_batch(transaction, batch_id) for batch_id in ids):
        steps = tuple(
            replace(step, arguments={}, value=None, errors=_redact_errors(step.errors))
            if isinstance(step, ReadStep)
            else step
            for step in batch.steps
        )
        if steps == batch.steps or _is_batch_in_use(batch, forget):
            continue
        if not transaction.fetch_rows("find_unpruned_operation", ids=batch.write_ids):
            save_batch(transaction, replace(batch, steps=steps))
    return ids[-1] if ids else ""


def _delete_expired_rows(older_than: float, transaction: Transaction) -> None:
    transaction.execute_query("delete_orphaned_lookup_keys")
    transaction.execute_query("delete_expired_charges", cutoff=transaction.now - older_than)
    transaction.execute_query("delete_old_early_reports", cutoff=transaction.now - older_than)
    transaction.execute_query("delete_expired_released_amounts")
    transaction.execute_query("delete_expired_counter_aliases")
    transaction.execute_query("delete_old_pause_events", cutoff=transaction.now - older_than)
    transaction.execute_query("delete_settled_notifications")
    transaction.execute_query("delete_old_receipts", cutoff=transaction.now - RECEIPT_RETENTION_SECONDS)


async def _prune_conversations(io: IOBackend, ledger: Ledger, older_than: float) -> None:
    delete_page = partial(
        delete_idle_conversations, older_than=older_than, min_waiting_age=MIN_SUSPENDED_RUN_AGE_SECONDS, count=PAGE_SIZE
    )
    while await ledger.write(io, delete_page):
        pass


async def _prune_runs(io: IOBackend, ledger: Ledger, older_than: float) -> int:
    """Delete old agent runs with their messages, and return their number.

    A run that ended or was interrupted is deleted unless a process holds its lease. A run that waits for an answer or
    an approval is deleted once it is a day old and all the operations of its request have been pruned.
    """
    deleted_count = 0
    ids = await ledger.read(io, partial(_list_old_runs, older_than))
    for page in batched(ids, PAGE_SIZE, strict=False):
        deleted_count += await ledger.write(io, partial(_delete_runs, list(page), older_than))
    return deleted_count


def _list_old_runs(older_than: float, transaction: Transaction) -> list[str]:
    cutoff = transaction.now - older_than
    suspended_cutoff = min(cutoff, transaction.now - MIN_SUSPENDED_RUN_AGE_SECONDS)
    return [
        id for (id,) in transaction.fetch_rows("list_prunable_runs", cutoff=cutoff, suspended_cutoff=suspended_cutoff)
    ]


def _delete_runs(ids: list[str], older_than: float, transaction: Transaction) -> int:
    rows = transaction.fetch_rows("delete_idle_runs", ids=ids, cutoff=transaction.now - older_than, now=transaction.now)
    transaction.execute_query("delete_entries_of_runs", ids=[id for (id,) in rows])
    transaction.execute_query("delete_orphaned_run_waits")
    return len(rows)


@dataclass(frozen=True, slots=True)
class Pin:
    """The definition of an MCP server's tool that a gateway trusts: as first seen, or as a person last accepted it."""

    server: str
    tool: str
    served_as: str
    definition: dict[str, Any]


type Pins = dict[tuple[str, str], Pin]  # by server and tool


def get_pins(servers: list[str], transaction: Transaction) -> Pins:
    """Return the pinned tools of `servers`."""
    rows = transaction.fetch_rows("list_pins", servers=servers)
    return {(server, tool): Pin(server, tool, name, decode_json(definition)) for server, tool, name, definition in rows}


def list_other_gateway_tools(file_name: str, transaction: Transaction) -> list[tuple[str, str]]:
    """Return the gateway file name and the served name of each tool pinned by a file other than `file_name`."""
    return transaction.fetch_rows("list_other_gateway_tools", file_name=file_name)


def add_pins(pins: Iterable[Pin], file_name: str, transaction: Transaction) -> None:
    """Store `pins` for the gateway file `file_name`. A tool that is already pinned keeps its pin."""
    transaction.acquire_locks(["pins"])
    for pin in pins:
        names = {"server": pin.server, "tool": pin.tool, "served_as": pin.served_as, "file_name": file_name}
        transaction.execute_query("insert_pin", **names, definition=format_json(pin.definition), now=transaction.now)


def update_pin(pin: Pin, transaction: Transaction) -> None:
    """Replace the stored definition of an already pinned tool with that of `pin`."""
    definition = format_json(pin.definition)
    transaction.execute_query(
        "update_pin", server=pin.server, tool=pin.tool, definition=definition, now=transaction.now
    )
