"""Transactional writes: the intent, the tool's own SQL and the result are one transaction of the ledger."""

import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any
from weakref import WeakKeyDictionary
lazy import asyncio

from duly.concurrency import BLOCKING_IO, run_in_thread, run_inline, run_sync
from duly.core import Fail, Problem
from duly.core.errors import CodedError
from duly.core.facts import load_facts
from duly.ledger import CommitInDoubt, Ledger, LedgerUnavailable, Transaction
from duly.ledger.ledger import forbid_nested_writes
from duly.ledger.operations import Operation, mark_undelivered
from duly.ledger.tool_connection import ToolConnectionError
from duly.runtime.attempts import Attempt, AttemptResult
from duly.runtime.calls import Call, convert_error
from duly.runtime.delivery import revoke_delivery, update_in_chunks
from duly.runtime.environment import Environment
from duly.tools import Context

log = logging.getLogger("duly")

type RecordIntent = Callable[[Transaction], Operation | None]

# The operations whose commit was in doubt. Each may be recorded as delivered, although its caller was told "unknown".
_IDS_IN_DOUBT: WeakKeyDictionary[Ledger, set[str]] = WeakKeyDictionary()


def _make_failure(code: str, cause: str, retryable: bool = False) -> AttemptResult:
    errors = (Problem(code, cause),)
    return AttemptResult("fail", {"errors": errors, "layer": "effect", "retryable": retryable, "partial": None})


TRANSACTION_LOST = _make_failure("ledger_unavailable", "Its transaction was lost. Nothing was changed.", retryable=True)
CHANGES_DISCARDED = _make_failure("rolled_back", "The tool rolled back its own changes. Nothing was changed.")
TOOL_RAISED = _make_failure("tool_error", "The tool raised an unexpected error. Nothing was changed.")


class _ToolFailedError(Exception):
    """Rolls back the transaction in which a tool has failed."""


async def revoke_deliveries_in_doubt(env: Environment) -> None:
    """Mark the writes whose commit was in doubt as undelivered, so that a retry in any request finds them."""
    if operation_ids := set(_IDS_IN_DOUBT.get(env.ledger, ())):
        await update_in_chunks(env, mark_undelivered, operation_ids)
        _IDS_IN_DOUBT[env.ledger] -= operation_ids


class TransactionalAttempt(Attempt):
    """The only invocation of a transactional tool for one call.

    If the tool fails, its whole transaction is rolled back and a second one records the failure. So does any
    transaction after the first that reached the tool, which is therefore never called twice.
    """

    def __init__(self, env: Environment, call: Call) -> None:
        self._env, self._call = env, call
        self._was_invoked = False

    async def commit(self, ctx: Context[Any], record_intent: RecordIntent) -> Operation | None:
        """Return what `record_intent` returns, after running the tool and recording its result if that is a start."""
        env, callback = self._env, partial(self._run_transaction, ctx, record_intent)
        try:
            with suppress(_ToolFailedError):
                return await env.ledger.write(env.io, callback, exclusive=True)
        except CommitInDoubt:
            if self._was_invoked:
                _IDS_IN_DOUBT.setdefault(env.ledger, set()).add(self.operation.id)
            raise
        except LedgerUnavailable:
            if not self._was_invoked:
                raise
        except BaseException as error:
            if self._was_invoked and not isinstance(error, Exception):  # a cancellation is raised after the commit
                await revoke_delivery(env, [self.operation.id])
            raise
        return await env.write_ledger(callback)

    async def run(self, returns_to_caller: bool) -> Operation:
        """Return the operation as `commit` has recorded it."""
        return self.operation

    def _run_transaction(
        self, ctx: Context[Any], record_intent: RecordIntent, transaction: Transaction
    ) -> Operation | None:
        operation = record_intent(transaction)
        if operation is None or operation.state != "running":
            return operation
        if not self._was_invoked:
            ctx.facts.update(load_facts(operation.facts, operation.fact_types))
            super().__init__(self._env, self._call, ctx, operation, time.monotonic())
            self._was_invoked, self.result = True, TRANSACTION_LOST
            self.result = self._call_in_transaction(transaction)
            if self.result.event == "fail":
                raise _ToolFailedError
        else:
            self.operation, self.has_returned = operation, False
            self.result = self.result if self.result.event == "fail" else TRANSACTION_LOST
        self.operation = self._record_end(not operation.batch, transaction)
        return self.operation

    def _call_in_transaction(self, transaction: Transaction) -> AttemptResult:
        timeout = self._call.tool.options.timeout
        tool_transaction = transaction.begin_tool_transaction(max(timeout or 0, self._env.config.lease))
        try:
            with forbid_nested_writes(self._env.ledger):
                invocation = self._start_tool(replace(self._ctx, connection=tool_transaction.proxy))
                is_done = run_sync(BLOCKING_IO.wait(invocation, timeout))
        finally:
            tool_transaction.revoke()
        if not is_done:
            invocation.cancel()
            tool_transaction.abandon()
            cause = f"The tool did not answer in {timeout:g} seconds. Nothing was changed."
            return _make_failure("timeout", cause, retryable=True)
        try:
            result = self._classify_result(invocation.result())
            if result.event != "fail":
                tool_transaction.prepare_commit()
        except CodedError as error:
            problem = convert_error(error)
            return _make_failure(problem.code, problem.message, isinstance(error, Fail) and bool(error.retryable))
        except Exception as error:
            if isinstance(error, ToolConnectionError):
                log.warning("%s: %s", self._call.tool.name, error)
            self._call.log_exception("the tool", error)
            return TRANSACTION_LOST if tool_transaction.is_transient(error) else TOOL_RAISED
        if result.event == "doubt":  # an error result or an invalid one, which a rollback makes certain
            return _make_failure(result.changes["errors"][0].code, result.cause)
        return CHANGES_DISCARDED if result.event != "fail" and tool_transaction.has_discarded_changes else result

    def _start_tool(self, ctx: Context[Any]) -> Future[Any]:
        function = self._bind_tool(ctx)
        if self._call.tool.options.timeout is None and not iscoroutinefunction(function):
            invocation = run_inline(function)
            if invocation.exception() or not isinstance(awaitable := invocation.result(), Awaitable):
                return invocation
            return run_in_thread(partial(_call_on_own_loop, lambda: awaitable))
        return run_in_thread(partial(_call_on_own_loop, function))


def _call_on_own_loop(function: Callable[[], Any]) -> Any:
    """`ctx.connection` blocks. On a shared loop, waiting for a lock could stop the task that holds that lock."""
    result = function()
    return asyncio.run(result) if isinstance(result, Awaitable) else result
