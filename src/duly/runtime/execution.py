"""The path of one call: middleware, then the read path or the write path, each from top to bottom."""

import logging
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

from duly.core import TAKEN_STATUSES, Check, Fail, Outcome, Problem, Rejected
from duly.core.errors import CodedError
from duly.core.facts import load_facts
from duly.core.results import serialize_result
from duly.ledger import CommitInDoubt, LedgerError, LedgerUnavailable, Transaction
from duly.ledger.operations import (
    NoSuchOperation,
    Operation,
    OperationChanges,
    apply_timeouts,
    apply_transition,
    generate_id,
    get_operation,
    lock_operation,
    set_keys,
)
from duly.runtime.attempts import Attempt, get_attempt_changes, reconcile_operation
from duly.runtime.calls import Call, Caller, convert_error
from duly.runtime.delivery import Update, record_delivery, revoke_delivery
from duly.runtime.environment import Environment
from duly.runtime.grounding import get_messages_to_store
from duly.runtime.idempotency import (
    Conflict,
    LedgerSnapshot,
    LookupKeys,
    Reject,
    Replay,
    Wait,
    detect_conflict,
    detect_stored_conflict,
    may_see_arguments,
    set_alias_keys,
)
from duly.runtime.leases import Deadline, QueuePosition
from duly.runtime.middleware import CallInfo, Handler, run_middleware
from duly.runtime.observation import Observation, keep_identity_keys
from duly.runtime.offloaded import OffloadedAttempt, can_offload
from duly.runtime.pauses import PAUSED
from duly.runtime.policy import (
    PolicyEvaluation,
    dry_run_policy,
    evaluate_policy,
)
from duly.runtime.reports import clear_errors
from duly.runtime.supersession import index_confirmation, supersede_confirmations
from duly.telemetry import get_recorder
from duly.tools.invocation import ToolResult, describe_error_result
lazy from duly.runtime.transactional import TransactionalAttempt, revoke_deliveries_in_doubt

log = logging.getLogger("duly")

type CallOrRejection = Call | Outcome

RESOURCE_BUSY = Problem("resource_busy", "Other writes to this resource have not finished. Try again later.")
INTENT_NOT_RECORDED = Problem("ledger_unavailable", "The call could not be recorded, so the tool was not called.")
INTENT_IN_DOUBT = Problem(
    "ledger_unavailable", "The call may have been recorded, and may yet run. Send it again to find out."
)
RESULT_NOT_RECORDED = Problem("ledger_unavailable", "Its result could not be recorded. It may have taken effect.")
READ_ACCEPTED = Problem("invalid_result", "The tool returned duly.Accepted, which only a write may return.")
CANCELLED_BEFORE_ATTEMPT = Problem("cancelled", "Its caller was cancelled before the tool was called.")


# Entry points


async def execute_call(env: Environment, caller: Caller, call: CallOrRejection) -> Outcome:
    """Run a new call. A rejection passes through the middleware too."""
    if isinstance(call, Outcome):
        return await pass_through_middleware(env, caller, call)
    handler = partial(_execute_write if call.tool.writes else _execute_read, env, call)
    if not (env.config.middleware or get_recorder()):
        return await handler()
    info = CallInfo(call.tool.name, frozendict(call.arguments), caller.principal, caller.request, call.tool)
    return await _run_in_middleware(env, info, handler)


async def pass_through_middleware(env: Environment, caller: Caller, outcome: Outcome) -> Outcome:
    """Run the middleware for a call whose outcome is already decided."""

    async def get_outcome() -> Outcome:
        return outcome

    tool, arguments = env.registry.tools.get(outcome.action), frozendict(outcome.arguments)
    info = CallInfo(outcome.action, arguments, caller.principal, caller.request, tool, outcome.operation_id)
    return await _run_in_middleware(env, info, get_outcome)


async def start_operation(env: Environment, operation: Operation, caller: Caller | None = None) -> Outcome:
    """Run an approved or queued operation, if this runtime has its tool. `caller` is its requester, if present."""
    if env.registry.find_tool(operation) is None:
        return env.registry.make_outcome(operation)
    handler = partial(_execute_stored_write, env, operation, caller)
    if not (env.config.middleware or get_recorder()):
        return await handler()
    outcome = await _run_in_middleware(env, describe_operation(env, operation, caller), handler)
    if env.config.middleware and outcome.status == "rejected":
        # If a middleware rejected it, the operation is still waiting, and must not run later.
        await env.write_ledger(partial(reject_stored, operation, Rejected(outcome.layer or "rules", outcome.errors)))
    return outcome


def describe_operation(env: Environment, operation: Operation, caller: Caller | None = None) -> CallInfo:
    arguments = frozendict(env.registry.make_outcome(operation).arguments)
    principal, tool = caller.principal if caller else operation.requester, env.registry.find_tool(operation)
    return CallInfo(operation.action, arguments, principal, operation.request, tool, operation.id)


async def _run_in_middleware(env: Environment, info: CallInfo, handler: Handler) -> Outcome:
    """If a middleware raises or returns another outcome in place of a write's, that outcome is undelivered."""
    withheld_ids: set[str] = set()

    async def run_handler() -> Outcome:
        outcome = await handler()
        if outcome.operation_id and outcome.status in (*TAKEN_STATUSES, "failure"):
            withheld_ids.add(outcome.operation_id)
        return outcome

    try:
        outcome = await run_middleware(env.io, env.config.middleware, info, run_handler)
        withheld_ids.discard(outcome.operation_id or "")
        return outcome
    finally:
        await revoke_delivery(env, withheld_ids)


async def dry_run_call(env: Environment, call: Call, batch_usage: dict[str, Decimal] | None = None) -> Check:
    """Return what would stop the call now, without writing. See `dry_run_policy` for `batch_usage`."""
    if call.tool.writes:
        match detect_conflict(await env.read_ledger(partial(LedgerSnapshot, LookupKeys(call)))):
            case Reject(problem):
                return Check([problem], "effect")
            case Replay(operation):
                outcome = operation.to_outcome()
                return Check(outcome.errors, outcome.layer)
    try:
        required = await dry_run_policy(env, call, batch_usage=batch_usage)
    except Rejected as rejection:
        return Check(rejection.errors, rejection.layer)
    return Check(list(required.errors), "authorization") if required else Check()


# The read path: the policy, then the tool. It does not use the ledger.


async def _execute_read(env: Environment, call: Call) -> Outcome:
    observation = Observation(env.config.is_observing)
    try:
        evaluation = await evaluate_policy(env, call, observation=observation)
    except Rejected as rejection:
        observation.log(env, call)
        return call.make_rejection(rejection.layer, *rejection.errors)
    observation.log(env, call)
    try:
        returned = await env.io.call_with_timeout(call.tool.options.timeout, call.tool.bind_call(evaluation.ctx))
    except CodedError as error:
        return _make_failure(call, convert_error(error), retryable=isinstance(error, Fail) and error.retryable)
    except TimeoutError:
        return _make_failure(call, Problem("timeout", "The tool did not answer in time."), retryable=True)
    except Exception as error:
        call.log_exception("the tool", error)
        return _make_failure(call, Problem("tool_error", "The tool raised an unexpected error."), retryable=True)
    return _check_read_result(call, returned, evaluation.ctx.facts)


def _check_read_result(call: Call, returned: ToolResult, facts: dict[str, Any]) -> Outcome:
    if returned.accepted:
        return _make_failure(call, READ_ACCEPTED)
    is_error = call.tool.options.is_error
    try:
        if is_error and is_error(returned.value):
            return _make_failure(call, Problem("error_result", describe_error_result(returned.value)))
        value = call.tool.validate_result(returned.value)
    except Exception as error:
        call.log_exception("checking the result", error)
        return _make_failure(call, Problem("invalid_result", "The tool's result does not fit its declared type."))
    outcome = call.make_outcome(status="success", value=value, facts=facts)
    if reasons := outcome.serialize_value(returned.scan if value is returned.value else None):
        message = f"The tool's result cannot be converted to JSON: {reasons[0]}."
        log.warning("%s: %s", call.tool.name, message)
        return _make_failure(call, Problem("invalid_result", message))
    return outcome


def _make_failure(call: Call, error: Problem, retryable: bool = False) -> Outcome:
    return call.make_outcome(status="failure", layer="effect", errors=[error], retryable=retryable)


# The write path


async def _execute_write(env: Environment, call: Call) -> Outcome:
    try:
        result = await _WriteExecution(env, call).run()
    except LedgerUnavailable as error:
        log.warning("%s was not run. %s", call.tool.name, error)
        return make_unrecorded_outcome(call, error)
    if isinstance(result, Outcome):
        return result
    with suppress(LedgerUnavailable):
        return await _execute_stored_write(env, result, call.caller)
    return env.registry.make_outcome(result, replayed=True)


async def _execute_stored_write(env: Environment, operation: Operation, caller: Caller | None) -> Outcome:
    tool = env.registry.find_tool(operation)
    if tool is None:
        return env.registry.make_outcome(operation)
    try:
        call = env.registry.restore_call(operation, tool, caller)
        call.check_scopes()
    except Rejected as rejection:
        return env.registry.make_outcome(await env.write_ledger(partial(reject_stored, operation, rejection)))
    result = await _WriteExecution(env, call, operation).run()
    return result if isinstance(result, Outcome) else await _execute_stored_write(env, result, caller)


def make_unrecorded_outcome(call: Call, error: LedgerUnavailable) -> Outcome:
    """The tool was not called. But reconciliation may still send an intent that may be in the ledger."""
    if isinstance(error, CommitInDoubt):
        return call.make_outcome(status="unknown", layer="effect", errors=[INTENT_IN_DOUBT])
    return call.make_rejection("effect", INTENT_NOT_RECORDED)


class _WriteExecution:
    """Takes one write through conflict detection, the policy, the commit of its intent, and the attempt.

    The policy runs while no write to the call's resources does, and the intent commits only if none has started since.
    That is equivalent to holding a lock on the resources, except that a process that dies in a rule leaves no lock.

    Args:
        stored: The call's operation, if it has waited in the ledger.
    """

    def __init__(self, env: Environment, call: Call, stored: Operation | None = None) -> None:
        self._env, self._call, self._stored = env, call, stored
        self._keys = LookupKeys(call)
        self._reconciled_ids: set[str] = set()
        self._transactional = TransactionalAttempt(env, call) if call.tool.options.transactional else None
        self._offloaded: OffloadedAttempt | None = None
        self._pending_outcome: Outcome | None = None

    async def run(self) -> Outcome | Operation:
        """Return the outcome; or, if the call repeats an approved operation, that operation for the caller to start."""
        deadline = Deadline()
        if self._transactional:
            await revoke_deliveries_in_doubt(self._env)
        if self._env.config.is_observing and (self._stored is None or self._stored.state == "queued"):
            return await self._run_observed()
        with self._env.resource_queue.enqueue([*self._keys.last_write_keys, self._keys.fingerprint_key]) as position:
            result: Outcome | Operation | None = None if position.predecessors else await self._try_without_read()
            while not result:
                result = await self._try_once(position, deadline)
        if self._pending_outcome and self._env.notifier:  # outside the queue, since `on_pending` may approve at once
            await self._env.notifier.notify(self._env.io, self._pending_outcome)
        return result

    async def _run_observed(self) -> Outcome:
        """Run the call whatever the ledger and the policy say, and without waiting for other writes."""
        while True:
            snapshot, conflict = await self._env.read_ledger(self._detect_conflict)
            if self._stored and isinstance(conflict, Replay):  # another process has started it
                return self._env.registry.make_outcome(conflict.operation, replayed=True)
            observation = Observation(waives_all=True, conflict=None if self._stored else conflict)
            if outcome := await self._authorize_and_run(snapshot, observation):
                return outcome

    # 1. Duplicates and conflicts

    async def _try_without_read(self) -> Outcome | None:
        """Detect conflicts in the transaction of the intent. Returns None if the ledger must be read first after all.

        No hook may run for a duplicate, so the tool must have none. Only on SQLite is a commit of nothing free.
        """
        env, call = self._env, self._call
        if self._stored or self._transactional or env.ledger.is_shared or _has_policy_hooks(env, call):
            return None
        try:
            return await self._authorize_and_run(None, Observation())
        except LedgerError as error:  # a replay needs no commit
            if isinstance(error, CommitInDoubt) or (await env.read_ledger(self._detect_conflict))[1] is None:
                raise
        return None

    async def _try_once(self, position: QueuePosition, deadline: Deadline) -> Outcome | Operation | None:
        """Read the ledger and act on it. Returns None if it must be read again."""
        snapshot, conflict = await self._env.read_ledger(self._detect_conflict)
        match conflict:
            case Replay(operation) if operation.state not in ("running", "unknown"):
                return await self._replay(snapshot, operation)
            case _ if position.predecessors:
                await position.wait_for_predecessors(self._env.io, deadline)
            case _ if unknown_ids := snapshot.get_ids_in_state("unknown") - self._reconciled_ids:
                self._reconciled_ids |= unknown_ids
                for operation_id in unknown_ids:
                    await reconcile_operation(self._env, operation_id)
            case Replay(operation) | Wait(operation) if operation.state == "running" and not deadline.expired:
                await deadline.pause(self._env.io)
            case Replay(operation):
                return await self._replay(snapshot, operation)
            case Wait():
                return await self._reject_conflict(snapshot, Reject(RESOURCE_BUSY))
            case Reject():
                return await self._reject_conflict(snapshot, conflict)
            case None:
                outcome = await self._authorize_and_run(snapshot, Observation())
                is_timed_out = outcome is None and deadline.expired
                return await self._reject_conflict(snapshot, Reject(RESOURCE_BUSY)) if is_timed_out else outcome
        return None

    def _detect_conflict(self, transaction: Transaction) -> tuple[LedgerSnapshot, Conflict]:
        snapshot = LedgerSnapshot(self._keys, transaction)
        if self._stored is None:
            return snapshot, detect_conflict(snapshot)
        current = apply_timeouts(get_operation(transaction, self._stored.id), transaction.now)
        if (current.version, current.state) != (self._stored.version, self._stored.state):
            return snapshot, Replay(current)
        return snapshot, detect_stored_conflict(snapshot, current)

    async def _replay(self, snapshot: LedgerSnapshot, operation: Operation) -> Outcome | Operation:
        call = self._call
        if self._stored is None:
            updates = [partial(set_alias_keys, self._keys, operation)] if snapshot.get_alias_keys(operation) else []
            await self._deliver([operation] if operation.is_settled or operation.proposal_undelivered else [], updates)
        if operation.state == "approved":
            return operation
        outcome = self._env.registry.make_outcome(operation, replayed=True)
        if may_see_arguments(call.caller, operation):
            return outcome
        ignored = {name: call.arguments.get(name) for name in call.tool.options.ignore}  # the others are identical
        if all(outcome.proposed_arguments.get(name) == value for name, value in ignored.items()):
            return replace(outcome, arguments=outcome.arguments | ignored)
        # The facts and the preview may quote the other user's arguments.
        return replace(outcome, arguments=outcome.arguments | ignored, original_arguments=None, facts={}, preview=None)

    async def _reject_conflict(self, snapshot: LedgerSnapshot, conflict: Reject) -> Outcome:
        stored = self._stored
        if stored is None and conflict.reported:
            entries = snapshot.get_rejection_keys(conflict.reported[0])
            await self._deliver(conflict.reported, [partial(set_keys, entries=entries)], is_rejection=True)
        is_transient = conflict.problem.code in ("resource_busy", "resource_unsettled")
        if stored and is_transient and (stored.state == "approved" or stored.undoes):
            outcome = self._env.registry.make_outcome(stored)  # an approval survives a resource that is unavailable
            return replace(outcome, errors=[*outcome.errors, conflict.problem])
        return await self._reject(Rejected("effect", [conflict.problem]))

    async def _reject(self, rejection: Rejected) -> Outcome:
        if self._stored is None:
            return self._call.make_rejection(rejection.layer, *rejection.errors)
        if PAUSED in rejection.errors:  # a stored write waits
            outcome = self._env.registry.make_outcome(self._stored)
            return replace(outcome, errors=[*outcome.errors, PAUSED])
        operation = await self._env.write_ledger(partial(reject_stored, self._stored, rejection))
        return self._env.registry.make_outcome(operation)

    # 2. The policy

    async def _authorize_and_run(self, snapshot: LedgerSnapshot | None, observation: Observation) -> Outcome | None:
        """Returns None if the ledger has changed since `snapshot` or, without one, may have a conflict."""
        env, call = self._env, self._call
        operation = self._stored or (create_operation(snapshot) if snapshot else _create_operation(self._keys))
        try:
            evaluation = await evaluate_policy(env, call, operation, observation)
            start_time = time.monotonic()
            committed = await evaluation.run_with_preview(partial(self._commit_intent, snapshot, evaluation, operation))
        except Rejected as rejection:
            # A rule may have seen the effect of a write that started in the meantime, possibly an identical one.
            if snapshot is None or not await env.read_ledger(snapshot.is_current):
                return None
            Observation(rule_refusals=observation.rule_refusals).log(env, call)
            return await self._reject(rejection)
        if committed is None:
            return None
        if operation.state != "approved":  # it was observed when it was proposed
            observation.log(env, call, committed.id)
        if committed.state == "pending":
            self._pending_outcome = committed.to_outcome(call.arguments)
            return self._pending_outcome
        evaluation.ctx.facts.update(load_facts(committed.facts, committed.fact_types))
        started = self._transactional or self._offloaded
        return await self._run_attempt(started or Attempt(env, call, evaluation.ctx, committed, start_time))

    # 3. The intent

    async def _commit_intent(
        self, snapshot: LedgerSnapshot | None, evaluation: PolicyEvaluation, operation: Operation
    ) -> Operation | None:
        token = os.urandom(8).hex()
        record_intent = partial(self._record_intent, snapshot, evaluation, operation, token)
        if self._transactional:
            return await self._transactional.commit(evaluation.ctx, record_intent)
        is_observed = evaluation.observation.waives_all or evaluation.observation.rule_refusals
        is_offloaded = not is_observed and can_offload(self._env, self._call)
        offloaded = self._offloaded = OffloadedAttempt(self._env, self._call) if is_offloaded else None
        try:
            if offloaded:
                return await offloaded.commit(evaluation.ctx, record_intent)
            return await self._env.write_ledger(record_intent)
        except BaseException as error:
            if not (isinstance(error, Exception) or (offloaded and offloaded.was_invoked)):
                with suppress(LedgerError):
                    await self._env.write_ledger(partial(_withdraw_intent, operation.id, token))
            raise

    def _validate_snapshot(self, snapshot: LedgerSnapshot | None, transaction: Transaction) -> LedgerSnapshot | None:
        """Return `snapshot` if it is current or, if there is none yet, a new one if that shows no conflict."""
        if snapshot:
            return snapshot if snapshot.is_current(transaction) else None
        snapshot = LedgerSnapshot(self._keys, transaction)
        return snapshot if snapshot.is_clear() else None

    def _record_intent(
        self,
        snapshot: LedgerSnapshot | None,
        evaluation: PolicyEvaluation,
        operation: Operation,
        token: str,
        transaction: Transaction,
    ) -> Operation | None:
        """Record the write as pending or as running, with its keys and its limit usage. Raises `Rejected`."""
        counters = [request.counter for request in evaluation.limit_requests]
        transaction.acquire_locks([*self._keys.lock_names, *counters, operation.id])
        is_stored, config = operation.state != "new", self._env.config
        if (snapshot := self._validate_snapshot(snapshot, transaction)) is None:
            return None
        if is_stored and lock_operation(transaction, operation.id).version != operation.version:
            return None
        changes = _get_stored_changes(operation, self._keys) if is_stored else {}
        changes["facts"], changes["fact_types"] = evaluation.serialized_facts
        required = evaluation.finish(transaction)
        if evaluation.serialized_preview:
            changes |= evaluation.get_preview_changes(edits={})  # the edits have been merged into the arguments
        if required:
            if operation.state == "queued":
                raise Rejected("authorization", list(required.errors))
            changes["due_at"] = operation.due_at or transaction.now + config.approval_ttl
            changes |= {"required_approvals": required.names, "quorums": required.quorums}
            changes |= {"errors": required.errors, "layer": "authorization"}
            if not is_stored:
                changes["proposal_undelivered"] = self._call.caller.defers_delivery
            changes["messages"] = operation.messages or get_messages_to_store(self._call)
            committed = apply_transition(transaction, operation, "propose", **changes)
            set_keys(transaction, [(key, committed.id) for key in evaluation.confirmation_keys])
        else:
            changes |= clear_errors() | get_attempt_changes(operation, self._call, config.lease, transaction.now)
            changes |= {"start_token": token, "charges": evaluation.get_usage_records()}
            committed = apply_transition(transaction, operation, "start", **changes)
        entries, conflict = snapshot.get_new_keys(committed, is_stored), evaluation.observation.conflict
        set_keys(transaction, keep_identity_keys(snapshot, conflict, entries) if conflict else entries)
        if operation.state != "approved" and not operation.undoes:  # an approval is not a new proposal
            supersede_confirmations(transaction, snapshot)
        if committed.awaits_confirmation:
            index_confirmation(transaction, snapshot, committed)
        return committed

    # 4. The attempt

    async def _run_attempt(self, attempt: Attempt) -> Outcome:
        call, operation = self._call, attempt.operation
        returns_to_caller = not operation.batch  # any process may resume an atomic batch, which is delivered whole
        try:
            operation = await attempt.run(returns_to_caller)
            if operation.state == "unknown":
                operation = await reconcile_operation(self._env, operation.id)
            if returns_to_caller and operation.undelivered and (call.caller.is_requester or not call.may_repeat):
                await self._deliver([operation])
        except LedgerError as error:
            log.warning("The result of %s was not recorded. %s", operation.id, error)
            if returns_to_caller and isinstance(error, CommitInDoubt) and attempt.result.event == "succeed":
                # It may be recorded as delivered, and then a retry in a new request would be a new write.
                return call.make_outcome(status="success", operation_id=operation.id, value=attempt.value)
            if isinstance(error, CommitInDoubt) and (reference := attempt.result.changes.get("reference")):
                fields = {"operation_id": operation.id, "value": attempt.value, "reference": reference}
                return call.make_outcome(status="accepted", **fields)
            errors = [RESULT_NOT_RECORDED]
            return call.make_outcome(status="unknown", operation_id=operation.id, layer="effect", errors=errors)
        except BaseException:
            await revoke_delivery(self._env, [operation.id])
            raise
        if attempt.has_returned and operation.state in TAKEN_STATUSES:
            if operation.original_arguments is None:
                return operation.to_outcome(call.arguments, attempt.value)
            return replace(self._env.registry.make_outcome(operation), value=attempt.value)
        return self._env.registry.make_outcome(operation)

    # 5. Delivery

    async def _deliver(
        self, operations: Sequence[Operation], updates: Sequence[Update] = (), is_rejection: bool = False
    ) -> None:
        caller = self._call.caller
        if caller.batch is not None:  # a batch records its deliveries when it ends
            deferred = caller.batch.reported if is_rejection else caller.batch.received
            deferred.update((each.id, each) for each in operations if each.is_settled or each.is_in_review)
            operations = ()
        await record_delivery(self._env, caller, operations, updates)


def _has_policy_hooks(env: Environment, call: Call) -> bool:
    """Return whether `evaluate_policy` calls any function of the application."""
    tool = call.tool
    has_rules = tool.rules or env.registry.shared_rules.get(tool.name)
    has_review_hooks = tool.approval_hooks or tool.confirm_hook or tool.previewer
    return bool(has_rules or has_review_hooks or tool.amount_hooks or env.config.deps_for)


def create_operation(snapshot: LedgerSnapshot, batch_id: str | None = None) -> Operation:
    """Return the record of the snapshot's call, which is not in the ledger yet."""
    identical = snapshot.by_key.get(snapshot.keys.fingerprint_key)
    reused_key = identical.key if identical and identical.is_key_reusable else None
    return _create_operation(snapshot.keys, reused_key, batch_id)


def _create_operation(keys: LookupKeys, reused_key: str | None = None, batch_id: str | None = None) -> Operation:
    call = keys.call
    principal, options = call.caller.principal, call.tool.options
    return Operation(
        id=generate_id("op"),
        key=reused_key or str(uuid.uuid4()),
        tenant=principal.tenant,
        principal=principal.id,
        scopes=tuple(sorted(principal.scopes)),
        request=call.caller.request,
        prompt_digest=call.caller.prompt_digest,
        action=call.tool.name,
        once=bool(options.once_per),
        sensitive=options.sensitive,
        editable=options.editable,
        batch=batch_id,
        **_describe_arguments(call)
        | _describe_identity(keys, ())
        | {"messages": get_messages_to_store(call) if batch_id else ()},
    )


def _get_stored_changes(operation: Operation, keys: LookupKeys) -> OperationChanges:
    """An approver may have edited the call, and the tool's declaration may have changed, while it was stored."""
    changes = _describe_identity(keys, operation.digests)
    return changes | _describe_arguments(keys.call) | {"edits": {}} if operation.edits else changes


def _describe_arguments(call: Call) -> OperationChanges:
    arguments = call.tool.action.dump_arguments(call.arguments)
    proposed = None if call.proposed == arguments else serialize_result(call.proposed)
    return {
        "arguments": arguments,
        "proposed": proposed if isinstance(proposed, dict) else None,
        "resources": call.resources,
    }


def _describe_identity(keys: LookupKeys, earlier_digests: tuple[str, ...]) -> OperationChanges:
    return {
        "digests": tuple(dict.fromkeys((*earlier_digests, keys.fingerprint.value))),
        "explicit_defaults": keys.fingerprint.explicit_defaults,
        "similarity_key": keys.similarity_key,
        "run": keys.call.caller.run_id,
        "idempotent": keys.call.tool.options.idempotent,
    }


def reject_stored(stored: Operation, rejection: Rejected, transaction: Transaction) -> Operation:
    operation = lock_operation(transaction, stored.id)
    if operation.version != stored.version:
        return operation
    return apply_transition(transaction, operation, "refuse", errors=tuple(rejection.errors), layer=rejection.layer)


def _withdraw_intent(operation_id: str, token: str, transaction: Transaction) -> None:
    """If an interrupted commit of the intent succeeded, record that the tool was never called."""
    try:
        operation = lock_operation(transaction, operation_id)
    except NoSuchOperation:
        return
    if operation.start_token == token and operation.state == "running" and operation.attempt_count == 1:
        changes: OperationChanges = {"errors": (CANCELLED_BEFORE_ATTEMPT,), "layer": "effect", "retryable": True}
        apply_transition(transaction, operation, "fail", **changes | {"in_flight": 0, "undelivered": False})
