"""Layer 5: invoking a write whose intent is committed, verifying and recording its result, and reconciling it."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Literal, NamedTuple, Unpack

from duly.concurrency import IOBackend, run_in_thread, run_inline, run_sync
from duly.core import Accepted, Doubt, Fail, Problem, Refuse, Rejected
from duly.core.results import get_http_status, serialize_result
from duly.ledger import LedgerError, Transaction
from duly.ledger.operations import (
    EventName,
    Operation,
    OperationChanges,
    VersionConflict,
    apply_transition,
    get_operation,
    lock_operation,
)
from duly.runtime.calls import Call, convert_error, load_result
from duly.runtime.delivery import get_delivery_changes
from duly.runtime.environment import Environment
from duly.runtime.pauses import is_call_paused
from duly.runtime.policy import create_context
from duly.runtime.reports import (
    COMPENSATED,
    clear_errors,
    lock_reference,
    mark_compensated,
    normalize_reference,
    register_reference,
)
from duly.tools import Context
from duly.tools.invocation import ToolResult, describe_error_result, raise_if_exception, resembles_error

log = logging.getLogger("duly")

MAX_ATTEMPTS = 3
MAX_LEASE_SECONDS = 600
MIN_VERIFY_TIMEOUT_SECONDS = 5  # a write's short `timeout` must not keep a slower `verify` from ever answering

NEVER_APPLIED = Problem("not_applied", "It was not found, and the time in which it could take effect has passed.")

ITERATOR_EVIDENCE = "%s: `%s` returned an iterator, which is true even when it is empty. Return a row or a list."
INCOMPLETE_RESULT = "%s: the write returned, but part of its result is replaced by a note, because %s."
LATE_RESULT_LOST = "The late result of %s was not recorded. %s"
REFUSE_IN_TOOL = "%s: only a rule refuses. A write that knows that nothing happened raises duly.Fail."


# Results


class AttemptResult(NamedTuple):
    """What an attempt or a `verify` hook has established. The event "doubt" means that it is unknown."""

    event: Literal["succeed", "accept", "fail", "doubt"]
    changes: OperationChanges
    cause: str = ""  # why it is unknown


def _make_success_result(evidence: Any = None) -> AttemptResult:
    changes = clear_errors()
    if evidence is not None:
        changes["evidence"] = serialize_result(evidence)
    return AttemptResult("succeed", changes)


def _make_accepted_result(accepted: Accepted[Any]) -> AttemptResult:
    return AttemptResult("accept", clear_errors() | {"reference": normalize_reference(accepted.reference)})


def _make_failure_result(error: Fail) -> AttemptResult:
    errors, retryable, partial_effect = (convert_error(error),), bool(error.retryable), serialize_result(error.partial)
    return AttemptResult(
        "fail", {"errors": errors, "layer": "effect", "retryable": retryable, "partial": partial_effect}
    )


def _make_unknown_result(code: str, cause: str) -> AttemptResult:
    errors = (Problem(code, f"{cause} It may have taken effect."),)
    return AttemptResult("doubt", {"errors": errors, "layer": "effect"}, cause)


EFFECT_NOT_FOUND = _make_unknown_result("not_verified", "The tool returned, but its effect was not found.")
VERIFY_FAILED = _make_unknown_result("not_verified", "The tool returned, but its effect could not be looked up.")
CANCELLED = _make_unknown_result("cancelled", "Its caller was cancelled while it ran.")


def _record_result(
    transaction: Transaction,
    operation: Operation,
    result: AttemptResult,
    attempt_number: int,
    is_delivered: bool = False,
    **changes: Unpack[OperationChanges],
) -> Operation:
    """Apply the result of one attempt to a locked operation, whose state may have changed since the attempt began.

    `changes` are applied even if the result no longer changes the state.
    """
    event = _select_event(operation, result, is_latest=attempt_number == operation.attempt_count)
    if event != "return_late":
        changes |= result.changes
        if operation.state != "accepted":
            changes["undelivered"] = event == "doubt" or not is_delivered
        elif event == "succeed":
            changes["received_by"] = operation.received_by
        else:
            changes |= {"undelivered": False, "unclaimed": False}  # so that the next identical call runs
        if "evidence" in changes:
            changes["verified_at"] = transaction.now
        operation = mark_compensated(transaction, apply_transition(transaction, operation, event, **changes))
    elif changes:
        operation = apply_transition(transaction, operation, event, **changes)
    if result.event == "accept":
        return register_reference(transaction, operation, result.changes["reference"])
    return operation


def _lock_for_result(transaction: Transaction, operation_id: str, result: AttemptResult) -> Operation:
    if result.event == "accept":
        lock_reference(transaction, result.changes["reference"])
    return lock_operation(transaction, operation_id)


def _select_event(operation: Operation, result: AttemptResult, is_latest: bool) -> EventName:
    match result.event, operation.state:
        case "succeed", "running" | "unknown" | "accepted":
            return "succeed"
        case "accept", "running" | "unknown":
            return "accept"
        case "accept", "failure" if not operation.reference and COMPENSATED not in operation.errors:
            return "accept"
        case "succeed", "failure" if COMPENSATED not in operation.errors:
            return "land_late"
        case "fail", "running" | "unknown" | "accepted" if is_latest:
            return "fail"
        case "doubt", "running" if is_latest:
            return "doubt"
    return "return_late"


# One attempt


def get_attempt_changes(operation: Operation, call: Call, lease_seconds: float, now: float) -> OperationChanges:
    """Return the changes to commit before an attempt."""
    max_lease_expiry = now + max(MAX_LEASE_SECONDS, call.tool.options.timeout or 0)
    return {
        "attempt_count": operation.attempt_count + 1,
        "in_flight": operation.in_flight + 1,
        "first_sent_at": operation.first_sent_at or now,
        "alive_until": max(now + lease_seconds, operation.alive_until),
        "max_lease_expiry": max_lease_expiry,
        "due_at": min(now + lease_seconds, max_lease_expiry),
        "undelivered": True,
    }


class Attempt:
    """One invocation of a write tool.

    Args:
        operation: The record as the commit that announced this attempt left it.
        start_time: A reading of `time.monotonic` from before that commit.

    Attributes:
        result: What the attempt has established.
        value: What the tool returned, if `has_returned`.
    """

    def __init__(
        self, env: Environment, call: Call, ctx: Context[Any], operation: Operation, start_time: float
    ) -> None:
        self._env, self._call, self._ctx, self._start_time = env, call, ctx, start_time
        self._stored_value: Any = None
        self.operation = operation
        self.result = CANCELLED
        self.has_returned = False
        self.value: Any = None

    async def run(self, returns_to_caller: bool) -> Operation:
        """Invoke the tool and record the result. If the caller stops waiting, it is recorded when it arrives."""
        env, timeout = self._env, self._call.tool.options.timeout
        if await self._was_settled_elsewhere():
            return await env.write_ledger(partial(self._record_end, returns_to_caller))
        env.leases.add(self.operation.id)
        invocation = self._invoke_tool()
        try:
            is_done = await env.io.wait(invocation, timeout)
        except BaseException:
            with suppress(LedgerError):
                await self._stop_waiting(invocation, CANCELLED)
            raise
        if is_done:
            return await self._finish(env, invocation, returns_to_caller)
        result = _make_unknown_result("timeout", f"The tool did not answer in {timeout:g} seconds.")
        return await self._stop_waiting(invocation, result)

    def _may_have_lapsed(self) -> bool:
        return time.monotonic() - self._start_time >= self._env.config.lease / 2

    async def _was_settled_elsewhere(self) -> bool:
        """After a slow commit the lease may have expired, and another process may have settled the write."""
        env, operation_id = self._env, self.operation.id
        if not self._may_have_lapsed():
            return False
        await env.write_ledger(partial(env.leases.renew_leases, [operation_id]))
        return (await env.read_ledger(lambda transaction: get_operation(transaction, operation_id))).is_settled

    def _bind_tool(self, ctx: Context[Any]) -> Callable[[], Any]:
        tool, undone_value = self._call.tool, None
        if self.operation.undoes:
            undone_value = load_result(self._env.registry.tools[tool.action.name], self.operation.undone_value)
        return tool.bind_call(ctx, undone_value)

    def _invoke_tool(self) -> Future[Any]:
        io, tool, function = self._env.io, self._call.tool, self._bind_tool(self._ctx)
        if io.blocking and tool.options.timeout is None and not iscoroutinefunction(function):
            return run_inline(lambda: run_sync(io.call(function)))
        return io.start(function)

    async def _stop_waiting(self, invocation: Future[Any], result: AttemptResult) -> Operation:
        """Record the write as unknown. Its lease is renewed until the invocation ends."""
        detached = replace(self._env, io=self._env.io.get_detached_backend())

        def finish_late() -> None:
            try:
                run_sync(self._finish(detached, invocation, returns_to_caller=False))
            except LedgerError as error:
                log.warning(LATE_RESULT_LOST, self.operation.id, error)

        try:
            return await self._env.write_ledger(partial(self._record_unknown, result))
        finally:
            invocation.add_done_callback(lambda _: run_in_thread(finish_late))

    def _record_unknown(self, result: AttemptResult, transaction: Transaction) -> Operation:
        operation = lock_operation(transaction, self.operation.id)
        return _record_result(transaction, operation, result, self.operation.attempt_count)

    async def _finish(self, env: Environment, invocation: Future[Any], returns_to_caller: bool) -> Operation:
        try:
            self.result = await self._classify_invocation(env.io, invocation)
        finally:
            try:
                operation = await env.write_ledger(partial(self._record_end, returns_to_caller))
            finally:
                env.leases.remove(self.operation.id)
        return operation

    async def _classify_invocation(self, io: IOBackend, invocation: Future[Any]) -> AttemptResult:
        if invocation.cancelled():
            return CANCELLED
        match invocation.exception():
            case Fail() as error:
                return self._classify_failure(error)
            case Doubt() as error:
                problem = convert_error(error)
                return _make_unknown_result(problem.code, problem.message)
            case Exception() as error:
                self._call.log_exception("the tool", error)
                if isinstance(error, Refuse):
                    log.warning(REFUSE_IN_TOOL, self._call.tool.name)
                return _make_unknown_result("tool_error", "The tool raised an unexpected error.")
            case BaseException() as interrupt:
                raise interrupt
        return await self._classify_return(io, invocation.result())

    def _classify_failure(self, error: Fail) -> AttemptResult:
        if self.operation.attempt_count == 1:
            return _make_failure_result(error)
        cause = "It was sent again and that failed, which says nothing of the first attempt."
        return _make_unknown_result("resend_failed", cause)

    def _classify_result(self, returned: ToolResult) -> AttemptResult:
        tool, value = self._call.tool, returned.value
        result: AttemptResult | None
        try:
            if returned.accepted:
                value, result = tool.validate_result(value), _make_accepted_result(returned.accepted)
            elif (result := self._detect_error_result(value)) is None:
                value, result = tool.validate_result(value), _make_success_result()
        except Exception as error:
            self._call.log_exception("checking the result", error)
            result = _make_unknown_result("invalid_result", "The tool's result does not fit its declared type.")
        if result.event != "fail":
            self.has_returned, self.value = True, value
            self._stored_value, reasons = tool.dump_result(value, returned.scan if value is returned.value else None)
            if reasons:
                log.warning(INCOMPLETE_RESULT, tool.name, reasons[0])
        return result

    async def _classify_return(self, io: IOBackend, returned: ToolResult) -> AttemptResult:
        result = self._classify_result(returned)
        if self._call.tool.verifier is None or result.event == "accept":
            return result
        # A declared error stands unless `verify` finds the effect, since a failure may be retried.
        verified = await _verify_effect(io, self._call, self._ctx)
        return result if result.event == "fail" and verified.event == "doubt" else verified

    def _detect_error_result(self, value: Any) -> AttemptResult | None:
        tool = self._call.tool
        if tool.options.is_error:
            if tool.options.is_error(value):
                return self._classify_failure(Fail("error_result", describe_error_result(value)))
        elif (
            tool.detects_error_results
            and (tool.verifier is None or tool.options.transactional)
            and resembles_error(value)
        ):
            return _make_unknown_result("error_result", describe_error_result(value))
        return None

    def _record_end(self, returns_to_caller: bool, transaction: Transaction) -> Operation:
        operation = self.operation
        # A new record is almost always unchanged, so it is not read again unless the tool could have mutated a field.
        is_private = operation.version == 1 and not (operation.facts or operation.proposed or operation.undoes)
        if is_private and self.result.event == "succeed" and not operation.is_overdue(transaction.now):
            transaction.acquire_locks([operation.id])
            with suppress(VersionConflict):
                return self._apply_end(returns_to_caller, transaction, operation)
        return self._apply_end(returns_to_caller, transaction, _lock_for_result(transaction, operation.id, self.result))

    def _apply_end(self, returns_to_caller: bool, transaction: Transaction, operation: Operation) -> Operation:
        result, now = self.result, transaction.now
        in_flight = operation.in_flight - 1
        changes: OperationChanges = {"in_flight": in_flight}
        changes["alive_until"] = max(operation.alive_until, now) if in_flight else now
        if self.has_returned:
            changes["has_returned"] = True
            if operation.value is None and not operation.pruned and COMPENSATED not in operation.errors:
                changes["value"] = self._stored_value
        is_delivered = False
        if returns_to_caller and result.event != "doubt":
            has_no_effect = result.event == "fail" and not result.changes["partial"]
            is_delivered, delivery = get_delivery_changes(self._call, has_no_effect, now + self._env.config.lease)
            changes |= delivery
        return _record_result(transaction, operation, result, self.operation.attempt_count, is_delivered, **changes)


async def _verify_effect(io: IOBackend, call: Call, ctx: Context[Any]) -> AttemptResult:
    verifier, timeout = call.tool.verifier, call.tool.options.timeout
    if verifier is None:
        return EFFECT_NOT_FOUND
    try:
        evidence = await io.call_with_timeout(
            timeout and max(timeout, MIN_VERIFY_TIMEOUT_SECONDS), verifier.bind_context(ctx)
        )
        if isinstance(evidence, Accepted):
            return _make_accepted_result(evidence)
        if isinstance(evidence, Iterator | AsyncIterator):
            log.warning(ITERATOR_EVIDENCE, call.tool.name, verifier.name)
            return VERIFY_FAILED
        if (status := get_http_status(evidence) or 0) >= 400:  # an httpx response is truthy whatever its status
            return EFFECT_NOT_FOUND if status == 404 else VERIFY_FAILED
        return _make_success_result(evidence) if raise_if_exception(evidence) else EFFECT_NOT_FOUND
    except Fail as error:
        return _make_failure_result(error)
    except Exception as error:
        call.log_exception(f"`{verifier.name}`", error)
        return VERIFY_FAILED


# Reconciliation. An effect that is not found proves nothing, since the first request may still be in transit.


async def reconcile_operation(
    env: Environment,
    operation_id: str,
    on_unverified: Callable[[bool], None] | None = None,
    *,
    include_accepted: bool = False,
) -> Operation:
    """If the operation is unknown, verify it once and resend it if that is safe. Its outcome stays undelivered.

    With `include_accepted`, an accepted operation is verified too. It is never resent. If `verify` settles nothing,
    `on_unverified` is called with True if the effect was not found, and False if it could not be looked up.
    """
    operation, verify_time = await env.load_operation_and_time(operation_id)
    tool = env.registry.find_tool(operation)
    is_open = operation.state == "unknown" or (include_accepted and operation.state == "accepted")
    if not is_open or tool is None or not (tool.verifier or tool.options.dedupes):
        return operation
    try:
        call = env.registry.restore_call(operation, tool)
        ctx = await create_context(env, call, operation)
    except Rejected as rejection:
        log.warning("%s cannot be reconciled: %s", operation.id, ", ".join(error.code for error in rejection.errors))
        return operation
    result = await _verify_effect(env.io, call, ctx)
    if on_unverified and tool.verifier and result.event == "doubt":
        on_unverified(result is EFFECT_NOT_FOUND)
    if operation.state == "accepted" and result.event in ("accept", "doubt"):
        return operation
    if result.event != "doubt":
        return await env.write_ledger(partial(_record_verification, operation, result))
    if result is not EFFECT_NOT_FOUND or not (tool.options.dedupes or tool.options.settles is not None):
        return operation
    start_time = time.monotonic()
    operation, must_resend = await env.write_ledger(partial(_handle_missing_effect, env, call, operation, verify_time))
    return (
        await Attempt(env, call, ctx, operation, start_time).run(returns_to_caller=False) if must_resend else operation
    )


def _record_verification(verified: Operation, result: AttemptResult, transaction: Transaction) -> Operation:
    operation = _lock_for_result(transaction, verified.id, result)
    return _record_result(transaction, operation, result, verified.attempt_count)


def _handle_missing_effect(
    env: Environment, call: Call, verified: Operation, verify_time: float, transaction: Transaction
) -> tuple[Operation, bool]:
    """Record a resend or a failure if the tool's options allow one. Returns the operation, and whether to resend it."""
    operation, options, now = lock_operation(transaction, verified.id), call.tool.options, transaction.now
    if operation.state != "unknown" or operation.attempt_count != verified.attempt_count:
        return operation, False
    if options.dedupes and now < operation.first_sent_at + options.dedupes and operation.attempt_count < MAX_ATTEMPTS:
        if is_call_paused(transaction, call):
            return operation, False
        changes = get_attempt_changes(operation, call, env.config.lease, now)
        return apply_transition(transaction, operation, "resend", **changes), True
    # `verify_time` is from before the hook ran, since the write could take effect while the hook was answering.
    has_settled = options.settles is not None and verify_time >= operation.alive_until + options.settles
    if has_settled and call.tool.verifier and not operation.has_returned:
        changes = {"errors": (NEVER_APPLIED,), "layer": "effect", "retryable": True, "is_key_reusable": True}
        return _record_result(transaction, operation, AttemptResult("fail", changes), operation.attempt_count), False
    return operation, False
