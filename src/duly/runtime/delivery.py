"""Tracking whether a caller has received a final outcome. In doubt it has not, since delivering twice is harmless."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched

from duly.ledger import CommitInDoubt, LedgerError, Transaction
from duly.ledger.operations import (
    Operation,
    OperationChanges,
    apply_transition,
    lock_operation,
    mark_undelivered,
    update_operation,
)
from duly.runtime.calls import Call, Caller
from duly.runtime.environment import Environment

MAX_LOCKS_PER_TRANSACTION = 1000  # PostgreSQL's lock table is shared, and holds 6,400 by default

type Update = Callable[[Transaction], object]


def get_delivery_changes(call: Call, has_no_effect: bool, lease_expiry: float) -> tuple[bool, OperationChanges]:
    """Return whether the commit of a call's own final result delivers it, and the other changes for that commit."""
    caller = call.caller
    changes: OperationChanges = {"unclaimed": call.may_repeat and not caller.is_requester}
    if caller.is_requester and caller.run_id and not caller.is_window:
        changes["received_by"] = (caller.run_id,)
    is_deferred = _is_deferred(caller, has_no_effect) or (caller.batch is not None and not caller.defers_delivery)
    if is_deferred:
        changes["receiver_alive_until"] = lease_expiry
    return not is_deferred, changes


def _is_deferred(caller: Caller, has_no_effect: bool) -> bool:
    """A failure with no effect is delivered at once, so that the retry of an interrupted run makes a new attempt."""
    return caller.defers_delivery and not has_no_effect


async def record_delivery(
    env: Environment, caller: Caller, received: Iterable[Operation], updates: Sequence[Update] = ()
) -> None:
    """Record that `caller` is receiving these outcomes. This is the last commit of a call, and includes `updates`."""
    changed = {operation.id: operation for operation in received if _needs_receipt(caller, operation)}
    receipts: list[Update] = [partial(_record_receipt, caller, env.config.lease, changed[id]) for id in sorted(changed)]
    try:
        for chunk in batched([*updates, *receipts], MAX_LOCKS_PER_TRANSACTION, strict=False):
            with suppress(CommitInDoubt):  # it may be recorded as delivered, so it must be returned
                await env.write_ledger(partial(_apply_updates, chunk))
    except BaseException as error:
        if not isinstance(error, Exception):
            await revoke_delivery(env, [operation.id for operation in changed.values() if operation.undelivered])
        raise


def _needs_receipt(caller: Caller, operation: Operation) -> bool:
    if operation.is_in_review:
        is_new_receiver = caller.is_named_run and caller.run_id not in (operation.run, *operation.received_by)
        return is_new_receiver or (operation.proposal_undelivered and not caller.defers_delivery)
    if not (operation.is_settled and operation.attempt_count):
        return False
    return _delivers_now(caller, operation) or (caller.is_named_run and caller.run_id not in operation.received_by)


def _delivers_now(caller: Caller, operation: Operation) -> bool:
    return (operation.undelivered or operation.unclaimed) and not _is_deferred(caller, operation.has_no_effect)


def _apply_updates(updates: Iterable[Update], transaction: Transaction) -> None:
    for update in updates:
        update(transaction)


def _record_receipt(caller: Caller, lease_seconds: float, received: Operation, transaction: Transaction) -> None:
    operation = lock_operation(transaction, received.id)
    if operation.state != received.state:
        return
    received_by = operation.add_receiver(caller.run_id) if caller.is_named_run else operation.received_by
    if operation.is_in_review:
        is_undelivered = operation.proposal_undelivered and caller.defers_delivery
        update_operation(transaction, operation, received_by=received_by, proposal_undelivered=is_undelivered)
    elif _delivers_now(caller, operation):
        apply_transition(transaction, operation, "tell", undelivered=False, unclaimed=False, received_by=received_by)
    else:
        update_operation(
            transaction, operation, received_by=received_by, receiver_alive_until=transaction.now + lease_seconds
        )


async def revoke_delivery(env: Environment, operation_ids: Iterable[str]) -> None:
    """Mark outcomes as undelivered while an exception propagates, which a ledger error must not replace."""
    with suppress(LedgerError):
        await update_in_chunks(env, mark_undelivered, operation_ids)


async def update_in_chunks(env: Environment, update: Callable[..., None], operation_ids: Iterable[str]) -> None:
    """Call `update(transaction, operation_ids)` in as many transactions as the number of locks requires."""
    for chunk in batched(sorted(set(operation_ids)), MAX_LOCKS_PER_TRANSACTION, strict=False):
        await env.write_ledger(partial(update, operation_ids=chunk))
