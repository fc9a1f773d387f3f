"""Background recovery: recording timeouts, running approved writes and reconciling unknown ones."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from duly.concurrency import ASYNC_IO, Backoff
from duly.ledger import LedgerError, operations
from duly.runtime.executor import Executor

log = logging.getLogger("duly")

MAX_CONCURRENT_OPERATIONS = 16


@dataclass
class _RetrySchedule:
    due_time: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 60))


class RecoveryLoop:
    """Polls a ledger on behalf of a server, so that stored operations progress while no client calls.

    Args:
        get_executor: Returns the current executor. A gateway replaces its runtime when its tools change.
        advance: Whether to run approved writes and reconcile unknown ones, for the tools that the runtime has. If
            false, the loop only records lapsed leases and expired approvals, for all tools.
        reconcile: Whether advancing includes unknown writes, whose reconciliation may send them again.
    """

    def __init__(self, get_executor: Callable[[], Executor], *, advance: bool = True, reconcile: bool = True) -> None:
        self._get_executor = get_executor
        self._advances, self._reconciles = advance, reconcile
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._schedules: dict[tuple[str, str], _RetrySchedule] = {}  # by operation id and state

    async def run(self, interval: float) -> None:
        """Call `poll` every `interval` seconds until cancelled. An outage is logged once, and polling continues."""
        is_failing = False
        while True:
            try:
                await self.poll()
                is_failing = False
            except LedgerError as error:
                log.log(logging.DEBUG if is_failing else logging.WARNING, "Recovery is delayed. %s", error)
                is_failing = True
            await asyncio.sleep(interval)

    async def poll(self) -> None:
        """Start the work that is due, without waiting for it. Each operation is retried with backoff.

        Raises:
            LedgerError: The ledger cannot be read.
        """
        executor = self._get_executor()
        if executor.notifier:
            executor.notifier.start(ASYNC_IO)
        if not self._advances:
            with suppress(operations.NoSuchOperation):  # pruned in the meantime
                await executor.record_timeouts(ASYNC_IO)
            return
        actions = [name for name, tool in executor.registry.tools.items() if tool.writes]
        if not actions:
            return
        verifiable = [name for name in actions if executor.registry.tools[name].verifier]
        backlog = await executor.ledger.read(
            ASYNC_IO, lambda transaction: operations.list_backlog(transaction, actions, verifiable)
        )
        backlog = [(operation_id, state) for operation_id, state in backlog if self._reconciles or state == "approved"]
        self._schedules = {entry: self._schedules.get(entry) or _RetrySchedule() for entry in backlog}
        for (operation_id, _), schedule in self._schedules.items():
            is_due = schedule.due_time <= time.monotonic() and operation_id not in self._tasks
            if is_due and len(self._tasks) < MAX_CONCURRENT_OPERATIONS:
                schedule.due_time = time.monotonic() + schedule.backoff.next_delay()
                self._tasks[operation_id] = asyncio.create_task(self._advance_operation(executor, operation_id))

    def reset_backoff(self) -> None:
        """Make every operation due at the next poll, because what blocked it may have changed."""
        self._schedules = {}

    async def _advance_operation(self, executor: Executor, operation_id: str) -> None:
        try:
            with suppress(LedgerError, operations.NoSuchOperation):  # the next poll reports an outage
                await executor.advance_operation(ASYNC_IO, operation_id)
        finally:
            del self._tasks[operation_id]

    async def drain(self, timeout: float | None = None) -> None:
        """Wait up to `timeout` seconds for the operations that `poll` has started. They outlive `run`."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=timeout)
