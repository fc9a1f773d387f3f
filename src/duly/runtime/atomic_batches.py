"""Atomic batches: checked whole, recorded whole, and then run or rolled back by any process that finds one open.

Each step is a compare-and-set, so two processes may resume one batch at the same time.
"""

import dataclasses
import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial

from msgspec.structs import replace

from duly.core import Outcome, Principal, Problem, Proposal
from duly.core.results import serialize_result
from duly.ledger import LedgerError, LedgerUnavailable, Transaction, operations
from duly.ledger.operations import Batch, Operation, ReadStep, WriteStep, generate_id
from duly.runtime.attempts import reconcile_operation
from duly.runtime.batches import compute_execution_order, describe_failed_dependency, get_action_name
from duly.runtime.calls import Call, Caller, ToolRegistry, load_result
from duly.runtime.delivery import Update, record_delivery
from duly.runtime.environment import Environment
from duly.runtime.execution import (
    RESOURCE_BUSY,
    RESULT_NOT_RECORDED,
    CallOrRejection,
    create_operation,
    dry_run_call,
    execute_call,
    make_unrecorded_outcome,
    pass_through_middleware,
    start_operation,
)
from duly.runtime.fingerprints import compute_digest
from duly.runtime.idempotency import (
    UNDELIVERED_REPLAY_SECONDS,
    LedgerSnapshot,
    LookupKeys,
    Reject,
    Replay,
    Wait,
    describe_repeated_write,
    detect_conflict,
    set_alias_keys,
)
from duly.runtime.observation import Observation, keep_identity_keys
from duly.runtime.pauses import PAUSED, is_call_paused
from duly.runtime.sources import ALREADY_CHECKED
from duly.tools.tool import COMPENSATION_SUFFIX

log = logging.getLogger("duly")

MAX_ATOMIC_CALLS = 1000  # the batch is recorded in one transaction, which locks every resource

BATCH_TOO_LARGE = Problem("batch_too_large", f"An atomic batch has at most {MAX_ATOMIC_CALLS} calls. Split it.")
NOT_COMPENSABLE = Problem("not_compensable", "It cannot be undone, so it must be the last write of an atomic batch.")


class _BatchRejectedError(Exception):
    """These outcomes, by their indexes in the execution order, block the batch."""

    def __init__(self, rejections: dict[int, Outcome]) -> None:
        self.rejections = rejections


async def execute_atomic_batch(env: Environment, caller: Caller, calls: Sequence[CallOrRejection]) -> list[Outcome]:
    """Run `calls` one at a time, and compensate the writes if one fails. The outcomes are in the order of `calls`."""
    order = compute_execution_order(calls)
    executed: set[int] = set()
    outcomes = await _execute_in_order(env, caller, [calls[index] for index in order], executed)
    for index, outcome in enumerate(outcomes):
        if index not in executed:
            outcomes[index] = await pass_through_middleware(env, caller, outcome)
    return [outcome for _, outcome in sorted(zip(order, outcomes, strict=True))]


async def _execute_in_order(
    env: Environment, caller: Caller, entries: list[CallOrRejection], executed: set[int]
) -> list[Outcome]:
    if len(entries) > MAX_ATOMIC_CALLS:
        return _reject_valid_calls(entries, BATCH_TOO_LARGE)
    calls = [entry for entry in entries if isinstance(entry, Call)]
    try:
        if invalid := {index: entry for index, entry in enumerate(entries) if isinstance(entry, Outcome)}:
            raise _BatchRejectedError(invalid)
        opener = _BatchOpener(env, caller, calls)
        batch, is_new = await opener.open_batch()
    except _BatchRejectedError as error:
        cause = describe_failed_dependency(get_action_name(entries[min(error.rejections)]))
        return [error.rejections.get(index, each) for index, each in enumerate(_reject_valid_calls(entries, cause))]
    except LedgerUnavailable as error:
        log.warning("A batch was not run. %s", error)
        return [make_unrecorded_outcome(call, error) for call in calls]
    try:
        await resume_batch(env, batch.id, executed)
        outcomes = await _deliver_batch(env, caller, batch.id, opener.keys)
    except LedgerUnavailable as error:
        log.warning("The batch %s was not finished. %s", batch.id, error)
        ids = [step.operation_id if isinstance(step, WriteStep) else None for step in batch.steps]
        return [
            call.make_outcome(status="unknown", operation_id=id, layer="effect", errors=[RESULT_NOT_RECORDED])
            for call, id in zip(calls, ids, strict=True)
        ]
    return outcomes if is_new else [dataclasses.replace(outcome, replayed=True) for outcome in outcomes]


def _reject_valid_calls(entries: list[CallOrRejection], error: Problem) -> list[Outcome]:
    return [entry.make_rejection("effect", error) if isinstance(entry, Call) else entry for entry in entries]


# Checking and recording a batch


class _BatchOpener:
    """Finds the identical earlier batch, or checks every call and records a new one."""

    def __init__(self, env: Environment, caller: Caller, calls: list[Call]) -> None:
        self._env, self._caller, self._calls = env, caller, calls
        self.keys = [LookupKeys(call) if call.tool.writes else None for call in calls]
        self._fingerprint, self._legacy_fingerprint = self._compute_fingerprints()
        self._usage: dict[str, Decimal] = {}
        self._reported: list[Operation] = []  # what a rejection of the batch delivers
        self._updates: list[Update] = []

    def _compute_fingerprints(self) -> tuple[str, str]:
        values, legacy_values = [], []
        for call in self._calls:
            # Two identical batches of repeatable writes differ only by their call ids.
            call_id = (call.call_id or generate_id("call")) if call.may_repeat else None
            fingerprint = call.compute_fingerprint()
            values.append((fingerprint.value, fingerprint.explicit_defaults, call_id))
            legacy_values.append((fingerprint.legacy_value, call_id))
        owner = self._caller.principal.tenant, self._caller.principal.id
        return compute_digest(*owner, values), compute_digest(*owner, legacy_values)

    async def open_batch(self) -> tuple[Batch, bool]:
        """Return the batch, and whether it is new. Raises `_BatchRejectedError`."""
        env, calls = self._env, self._calls
        if identical := await env.read_ledger(self._find_identical):
            return identical, False
        results = [await self._check_call(call, keys) for call, keys in zip(calls, self.keys, strict=True)]
        for index in [index for index, call in enumerate(calls) if call.tool.writes][:-1]:
            if not calls[index].tool.compensator:
                results[index] = results[index] or calls[index].make_rejection("effect", NOT_COMPENSABLE)
        rejections = {index: outcome for index, outcome in enumerate(results) if outcome}
        if not rejections:
            return await env.write_ledger(self._record_batch)
        if identical := await env.read_ledger(self._find_identical):  # it started while the rules ran, and they saw it
            return identical, False
        await record_delivery(env, self._caller, self._reported, self._updates)
        raise _BatchRejectedError(rejections)

    def _find_identical(self, transaction: Transaction) -> Batch | None:
        """Return the same batch in this request, or in another if its outcome is undelivered and recent."""
        for fingerprint in () if self._env.config.is_observing else (self._fingerprint, self._legacy_fingerprint):
            if batch := operations.find_batch_in_request(transaction, fingerprint, self._caller.request):
                return batch
            if batch := operations.find_undelivered_batch(transaction, fingerprint):
                writes = (operations.get_operation(transaction, operation_id) for operation_id in batch.write_ids)
                ages = (transaction.now - (write.settled_at or write.updated_at) for write in writes)
                if batch.state != "done" or min(ages, default=0) <= UNDELIVERED_REPLAY_SECONDS:
                    return batch
        return None

    async def _check_call(self, call: Call, keys: LookupKeys | None) -> Outcome | None:
        """Return the outcome with which the call stops the batch, or None."""
        if self._env.config.is_observing:  # its policy is observed when it runs
            if keys:
                conflict = detect_conflict(await self._env.read_ledger(partial(LedgerSnapshot, keys)))
                Observation(waives_all=True, conflict=conflict).log(self._env, call)
            return await self._env.read_ledger(partial(_reject_if_paused, call)) if keys else None
        if keys:
            match detect_conflict(await self._read_reconciled_snapshot(keys)):
                case Reject(problem, reported):
                    self._reported += reported
                    return call.make_rejection("effect", problem)
                case Replay(operation) if operation.state in ("running", "unknown"):
                    return None
                case Replay(operation) if operation.state == "failure":
                    self._reported.append(operation)
                    self._updates.append(partial(set_alias_keys, keys, operation))
                    return self._env.registry.make_outcome(operation, replayed=True)
        check = await dry_run_call(self._env, call, self._usage)
        return None if check.valid else call.make_rejection(check.layer or "effect", *check.errors)

    async def _read_reconciled_snapshot(self, keys: LookupKeys) -> LedgerSnapshot:
        """Wait for each running write that concerns the call, reconcile each unknown one, and read the ledger again."""
        env = self._env
        snapshot = await env.read_ledger(partial(LedgerSnapshot, keys))
        unsettled_ids = snapshot.get_ids_in_state("running", "unknown")
        for operation_id in unsettled_ids:
            await _wait_and_reconcile(env, operation_id)
        return await env.read_ledger(partial(LedgerSnapshot, keys)) if unsettled_ids else snapshot

    def _record_batch(self, transaction: Transaction) -> tuple[Batch, bool]:
        transaction.acquire_locks(
            {self._fingerprint, *(name for keys in self.keys if keys for name in keys.lock_names)}
        )
        if identical := self._find_identical(transaction):  # it may have started while the rules ran
            return identical, False
        batch_id, order, principal = generate_id("batch"), _WriteOrder(), self._caller.principal
        steps: list[WriteStep | ReadStep] = []
        for call, keys in zip(self._calls, self.keys, strict=True):
            if keys is None:
                steps.append(ReadStep(call.tool.name, call.tool.action.dump_arguments(call.arguments)))
            elif isinstance(
                step := _queue_write(transaction, keys, batch_id, order, self._env.config.is_observing), WriteStep
            ):
                steps.append(step)
            else:
                raise _BatchRejectedError({len(steps): call.make_rejection("effect", step)})
        batch = Batch(
            id=batch_id,
            fingerprint=self._fingerprint,
            tenant=principal.tenant,
            principal=principal.id,
            scopes=tuple(principal.scopes),
            request=self._caller.request,
            steps=tuple(steps),
        )
        return operations.save_batch(transaction, batch), True


def _reject_if_paused(call: Call, transaction: Transaction) -> Outcome | None:
    return call.make_rejection("authorization", PAUSED) if is_call_paused(transaction, call) else None


class _WriteOrder:
    """The writes that an atomic batch has queued so far."""

    def __init__(self) -> None:
        self._indexes: dict[str, int] = {}
        self._last_by_resource: dict[str, int] = {}
        self._last_undeclared = -1

    def add_write(self, call: Call, operation_id: str) -> None:
        index = self._indexes[operation_id] = len(self._indexes)
        self._last_by_resource.update(dict.fromkeys(call.resource_ids, index))
        if call.tool.options.resource is None:
            self._last_undeclared = index

    def is_overwritten(self, call: Call, operation_id: str) -> bool:
        """Return whether a write queued after `operation_id`, which `call` repeats, may change the same resource."""
        index = self._indexes.get(operation_id, -1)
        if any(self._last_by_resource.get(resource, -1) > index for resource in call.resource_ids):
            return True
        return 0 <= index < (len(self._indexes) - 1 if call.tool.options.resource is None else self._last_undeclared)


def _queue_write(
    transaction: Transaction, keys: LookupKeys, batch_id: str, order: _WriteOrder, is_observing: bool
) -> WriteStep | Problem:
    """Record one write as queued, unless it is a replay or a conflict."""
    call, snapshot = keys.call, LedgerSnapshot(keys, transaction)
    match conflict := detect_conflict(snapshot):
        case _ if is_observing:
            pass
        case Reject(problem):
            return problem
        case Wait(operation) if keys.matches_operation(operation):  # queueing behind it would run the write twice
            return RESOURCE_BUSY
        case Replay(operation) if not (call.may_repeat and operation.batch == batch_id):
            if not operation.once and order.is_overwritten(call, operation.id):
                return describe_repeated_write(operation)
            operations.set_keys(transaction, snapshot.get_alias_keys(operation))
            if not operation.batch:
                operations.update_operation(
                    transaction, operations.lock_operation(transaction, operation.id), is_referenced=True
                )
            return WriteStep(operation.id, is_own=False)
    operation = operations.apply_transition(transaction, create_operation(snapshot, batch_id), "queue", layer="effect")
    entries = snapshot.get_new_keys(operation)
    operations.set_keys(transaction, keep_identity_keys(snapshot, conflict, entries) if is_observing else entries)
    order.add_write(call, operation.id)
    return WriteStep(operation.id, is_own=True)


# Running a recorded batch


async def resume_open_batches(env: Environment) -> list[str]:
    """Resume each open batch that no live process is running. Returns the ids of the writes of all open batches."""
    write_ids = []
    for batch in await env.read_ledger(operations.list_open_batches):
        states = {(await env.load_operation(id)).state for id in (*batch.write_ids, *batch.compensation_ids)}
        if "running" not in states and not (batch.state == "forward" and "unknown" in states):
            await resume_batch(env, batch.id, set())
        write_ids += batch.write_ids
    return write_ids


async def resume_batch(env: Environment, batch_id: str, executed: set[int]) -> None:
    """Continue as far as possible, and add the index of each step that passes through the middleware to `executed`."""
    batch = await env.read_ledger(lambda transaction: operations.get_batch(transaction, batch_id))
    if batch.state == "forward":
        batch = await _run_steps(env, batch, executed)
    if batch.state == "back":
        statuses = [(await _run_write(env, batch, id))[0].status for id in batch.compensation_ids]
        if "pending" not in statuses:
            await env.write_ledger(partial(_finish_batch, batch_id, "back"))


async def _run_steps(env: Environment, batch: Batch, executed: set[int]) -> Batch:
    for index, step in enumerate(batch.steps):
        if isinstance(step, WriteStep):
            outcome, was_started = await _run_write(env, batch, step.operation_id)
        elif step.action not in env.registry.tools:
            return batch
        else:
            outcome, was_started = await _run_read(env, batch, index, step), not step.done
        if was_started:
            executed.add(index)
        if outcome.status in ("pending", "unknown", "accepted"):
            return batch
        if outcome.status != "success":
            batch = await env.write_ledger(partial(_start_rollback, env.registry, batch.id, outcome.action))
            if batch.state != "forward" or isinstance(step, WriteStep):
                return batch
    return await env.write_ledger(partial(_finish_batch, batch.id, "forward"))


async def _wait_and_reconcile(env: Environment, operation_id: str) -> Operation:
    operation = await env.wait_while_running(await env.load_operation(operation_id))
    return await reconcile_operation(env, operation_id) if operation.state == "unknown" else operation


async def _run_write(env: Environment, batch: Batch, operation_id: str) -> tuple[Outcome, bool]:
    """Return the write's outcome, and whether this process started it."""
    operation = await _wait_and_reconcile(env, operation_id)
    if operation.state != "queued" or operation.batch != batch.id:
        return env.registry.make_outcome(operation), False
    outcome = await start_operation(env, operation)
    if env.config.middleware:  # the batch continues from what was recorded, whatever a middleware returned
        outcome = env.registry.make_outcome(await env.load_operation(operation_id))
    return outcome, True


async def _run_read(env: Environment, batch: Batch, index: int, step: ReadStep) -> Outcome:
    if not step.done:
        caller = Caller(
            Principal(batch.principal, batch.tenant, batch.scopes), batch.request, conversation=ALREADY_CHECKED
        )
        outcome = await execute_call(
            env, caller, env.registry.validate_call(Proposal(step.action, step.arguments), caller)
        )
        finished = replace(step, done=True, value=serialize_result(outcome.value), errors=tuple(outcome.errors))
        step = await env.write_ledger(partial(operations.save_read, batch_id=batch.id, index=index, step=finished))
    return _make_read_outcome(env.registry, batch, step)


def _start_rollback(registry: ToolRegistry, batch_id: str, failed_action: str, transaction: Transaction) -> Batch:
    """Reject the queued writes and queue the compensations, last first; unless a write cannot be compensated now."""
    batch = operations.lock_batch(transaction, batch_id)
    own_ids = [step.operation_id for step in batch.steps if isinstance(step, WriteStep) and step.is_own]
    writes = [operations.lock_operation(transaction, operation_id) for operation_id in own_ids]
    succeeded = [write for write in writes if write.state == "success"]
    is_compensable = all((tool := registry.find_tool(write)) and tool.compensator for write in succeeded)
    has_open_write = any(write.state in ("running", "unknown", "accepted") for write in writes)
    if batch.state != "forward" or not is_compensable or has_open_write:
        return batch
    errors = (describe_failed_dependency(failed_action),)
    for write in writes:
        if write.state == "queued":
            operations.apply_transition(transaction, write, "refuse", errors=errors)
    compensations = [_create_compensation(write) for write in reversed(succeeded)]
    ids = [operations.apply_transition(transaction, each, "queue", layer="effect").id for each in compensations]
    return operations.save_batch(transaction, replace(batch, state="back", compensation_ids=tuple(ids)))


def _create_compensation(write: Operation) -> Operation:
    caller_fields = ("tenant", "principal", "scopes", "request", "batch")
    call_fields = ("arguments", "proposed", "sensitive", "resources", "digests", "facts", "fact_types")
    return Operation(
        id=generate_id("op"),
        key=str(uuid.uuid4()),
        action=write.action + COMPENSATION_SUFFIX,
        undoes=write.id,
        undone_value=write.value,
        **{name: getattr(write, name) for name in caller_fields + call_fields},
    )


def _finish_batch(batch_id: str, expected_state: str, transaction: Transaction) -> Batch:
    batch = operations.lock_batch(transaction, batch_id)
    return operations.save_batch(transaction, replace(batch, state="done")) if batch.state == expected_state else batch


# Delivering its outcomes


async def _deliver_batch(
    env: Environment, caller: Caller, batch_id: str, keys: list[LookupKeys | None]
) -> list[Outcome]:
    batch, writes = await env.read_ledger(partial(_load_batch, batch_id))
    updates: list[Update] = (
        [partial(_set_undelivered, batch_id, False)] if batch.state == "done" and batch.undelivered else []
    )
    if caller.request != batch.request:
        updates.append(partial(operations.save_batch_alias, batch=batch, request=caller.request))
        pairs = zip(filter(None, keys), batch.write_ids, strict=True)
        updates += [partial(set_alias_keys, write_keys, writes[operation_id]) for write_keys, operation_id in pairs]
    try:
        await record_delivery(env, caller, writes.values(), updates)
    except BaseException as error:
        if not isinstance(error, Exception):
            with suppress(LedgerError):
                await env.write_ledger(partial(_set_undelivered, batch_id, batch.undelivered))
        raise
    return [
        _make_read_outcome(env.registry, batch, step)
        if isinstance(step, ReadStep)
        else env.registry.make_outcome(writes[step.operation_id], replayed=not step.is_own)
        for step in batch.steps
    ]


def _load_batch(batch_id: str, transaction: Transaction) -> tuple[Batch, dict[str, Operation]]:
    batch = operations.get_batch(transaction, batch_id)
    return batch, {id: operations.get_operation(transaction, id) for id in (*batch.write_ids, *batch.compensation_ids)}


def _set_undelivered(batch_id: str, undelivered: bool, transaction: Transaction) -> None:
    operations.save_batch(transaction, replace(operations.lock_batch(transaction, batch_id), undelivered=undelivered))


def _make_read_outcome(registry: ToolRegistry, batch: Batch, step: ReadStep) -> Outcome:
    tool = registry.tools[step.action]
    make_outcome = partial(Outcome, action=step.action, arguments=step.arguments, sensitive=tool.options.sensitive)
    if step.done and not step.errors:
        return make_outcome("success", value=load_result(tool, step.value))
    if step.done:
        return make_outcome("failure", errors=list(step.errors), layer="effect")
    if batch.state == "forward":
        return make_outcome("pending", errors=[operations.WAITING_ERRORS["queued"]], layer="effect")
    return make_outcome("rejected", errors=[describe_failed_dependency("")], layer="effect")
