"""A sync write of an async caller: its intent, its tool and its result take one switch to a worker thread."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from duly.concurrency import has_free_thread, run_in_thread, run_inline, run_sync
from duly.core.facts import load_facts
from duly.ledger import LedgerError, Transaction
from duly.ledger.operations import Operation
from duly.runtime.attempts import CANCELLED, LATE_RESULT_LOST, Attempt
from duly.runtime.calls import Call
from duly.runtime.delivery import revoke_delivery
from duly.runtime.environment import Environment
from duly.tools import Context

log = logging.getLogger("duly")

type RecordIntent = Callable[[Transaction], Operation | None]


def can_offload(env: Environment, call: Call) -> bool:
    """A timeout needs a second thread, a `verify` hook must be cancellable, and a full pool must not delay a commit."""
    tool = call.tool
    if env.io.blocking or tool.options.timeout is not None or tool.verifier:
        return False
    return not iscoroutinefunction(tool.body.function) and has_free_thread()


class OffloadedAttempt(Attempt):
    """An attempt that runs on the thread that commits its intent. A cancellation has the same effect as in `Attempt`.

    Attributes:
        was_invoked: Whether the tool has been called. It does not change once `commit` has raised.
    """

    def __init__(self, env: Environment, call: Call) -> None:
        self._env, self._call = env, call
        self._lock = threading.Lock()
        self._is_cancelled = self._is_in_tool = self.was_invoked = False
        self._completion: Future[Operation] | None = None

    async def commit(self, ctx: Context[Any], record_intent: RecordIntent) -> Operation | None:
        """Return what `record_intent` returns, after running the tool and recording its result if that is a start."""
        detached = replace(self._env, io=self._env.io.get_detached_backend())
        job = run_in_thread(partial(self._run_job, detached, ctx, record_intent))
        try:
            await self._env.io.wait(job, None)
        except BaseException:
            await self._cancel_job(job)
            raise
        return job.result()

    async def run(self, returns_to_caller: bool) -> Operation:
        """Return the operation as the worker has recorded it, or run the attempt if the worker has not."""
        return self._completion.result() if self._completion else await super().run(returns_to_caller)

    def _run_job(self, detached: Environment, ctx: Context[Any], record_intent: RecordIntent) -> Operation | None:
        start_time = time.monotonic()
        operation = run_sync(detached.write_ledger(record_intent))
        if operation is None or operation.state != "running":
            return operation
        ctx.facts.update(load_facts(operation.facts, operation.fact_types))
        super().__init__(self._env, self._call, ctx, operation, start_time)
        function = self._bind_tool(ctx)
        with self._lock:
            if self._is_cancelled or self._may_have_lapsed():
                return operation
            self._is_in_tool = self.was_invoked = True
        detached.leases.add(operation.id)
        invocation = run_inline(lambda: run_sync(detached.io.call(function)))
        with self._lock:
            self._is_in_tool, is_late = False, self._is_cancelled
        returns_to_caller = not (is_late or operation.batch)
        self._completion = run_inline(lambda: run_sync(self._finish(detached, invocation, returns_to_caller)))
        if is_late and isinstance(error := self._completion.exception(), LedgerError):
            log.warning(LATE_RESULT_LOST, operation.id, error)
        return operation

    async def _cancel_job(self, job: Future[Operation | None]) -> None:
        """Wait for a commit that is in progress, but not for the tool."""
        with self._lock:
            self._is_cancelled, is_in_tool = True, self._is_in_tool
        try:
            if is_in_tool:
                with suppress(LedgerError):
                    await self._env.write_ledger(partial(self._record_unknown, CANCELLED))
            elif not job.cancel():
                await self._env.io.offload(job.exception)
        finally:
            if self.was_invoked:
                await revoke_delivery(self._env, [self.operation.id])
