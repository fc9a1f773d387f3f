"""Continues runs whose approvals have been decided, with no service other than the ledger."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
lazy import asyncio

from duly.agent.config import AgentConfig, AgentGraph
from duly.agent.executor import CancellationToken
from duly.agent.runner import Runner
from duly.agent.state import Run
from duly.concurrency import ASYNC_IO, Backoff, IOBackend, run_until_signal
from duly.core import Principal
from duly.core.errors import check_positive, check_type
from duly.ledger import LedgerError, operations, runs
from duly.models import ModelError
from duly.runtime import Runtime

log = logging.getLogger("duly.worker")

POLL_INTERVAL_SECONDS = 0.5


async def find_ready_runs(io: IOBackend, graph: AgentGraph) -> dict[str, Principal]:
    """Map each of the root agent's runs that waits for a decided or expired approval to its principal."""
    with suppress(operations.NoSuchOperation):  # pruned in the meantime
        await graph.runtime.executor.record_timeouts(io)
    list_runs = partial(runs.list_ready_runs, agent=graph.root_agent.name, actions=list(graph.get_write_tool_names()))
    return await graph.runtime.ledger.read(io, list_runs)


async def resume_ready_runs(io: IOBackend, agent: AgentConfig, deps: Any) -> list[Run[Any]]:
    """Implement `Agent.resume_ready_runs`."""
    resumed_runs = []
    for run_id, principal in (await find_ready_runs(io, AgentGraph(agent))).items():
        if run := await _resume_run(Runner(io, agent, principal, deps=deps).with_run_id(run_id), has_caller=True):
            resumed_runs.append(run)
    return resumed_runs


async def _resume_run(runner: Runner, *, has_caller: bool) -> Run[Any] | None:
    """Return the run if this call advanced it. An error is logged, so that one run cannot stop the others."""
    try:
        run = await runner.execute_run(delivers_outcomes=has_caller)
    except (ModelError, LedgerError) as error:
        log.warning("%s could not be resumed, and will be retried. %s", runner.run_id, error)
    except Exception as error:  # its message can quote an argument
        log.warning("%s was interrupted by %s; the INFO level has its text", runner.run_id, type(error).__name__)
        log.info("%s was interrupted", runner.run_id, exc_info=True)
    else:
        return run if runner.has_advanced else None
    return None


@dataclass
class _RetrySchedule:
    due_time: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 300))


class LocalWorker:
    """Resumes an agent's runs when their approvals are decided, and reconciles its writes. It needs only the ledger.

    Any number may share a ledger. Use it as an `async with` block to work in the background of a server.

    Args:
        app: An `Agent`, or a `Runtime`, which is only reconciled.
        concurrency: The maximum number of runs that it executes at once.
        drain: Seconds that its runs have to end after a stop is requested. The next worker continues the rest.
        reconcile_every: Seconds between two calls of `Runtime.reconcile`.

    Raises:
        TypeError: `app` has another type.
        ValueError: A number is out of range.
    """

    def __init__(
        self, app: AgentConfig | Runtime, *, concurrency: int = 100, drain: float = 20, reconcile_every: float = 10
    ) -> None:
        check_type("app", app, AgentConfig | Runtime, "a duly.Agent or a duly.Runtime")
        check_positive("concurrency", concurrency)
        check_positive("reconcile_every", reconcile_every)
        if drain != 0:
            check_positive("drain", drain)
        self._graph = AgentGraph(app) if isinstance(app, AgentConfig) else None
        self._runtime = app if isinstance(app, Runtime) else AgentGraph(app).runtime
        self.ledger = self._runtime.ledger
        self._concurrency, self._drain_seconds, self._reconcile_interval = concurrency, drain, reconcile_every
        self._tasks: dict[str, tuple[asyncio.Task[Any], CancellationToken]] = {}
        self._schedules: dict[str, _RetrySchedule] = {}

    def run(self) -> None:
        """Work until SIGTERM or Ctrl-C, and then drain."""
        run_until_signal(self.arun)

    async def arun(self) -> None:
        """Work until cancelled, and then drain."""
        stop_requested = asyncio.Event()
        runtimes = self._graph.list_writing_runtimes() if self._graph else [self._runtime]
        reconciliation = asyncio.create_task(self._reconcile_periodically(runtimes, stop_requested))
        log.info("Working on %r", self.ledger)
        try:
            if self._graph:
                await self._poll_runs(self._graph)
            await asyncio.wait([reconciliation])
        finally:
            stop_requested.set()
            await self._drain_tasks(reconciliation)

    async def __aenter__(self) -> None:
        self._background_task = asyncio.create_task(self.arun())

    async def __aexit__(self, *_: object) -> None:
        self._background_task.cancel()
        await asyncio.wait([self._background_task])

    async def _reconcile_periodically(self, runtimes: Sequence[Runtime], stop_requested: asyncio.Event) -> None:
        while not stop_requested.is_set():
            for runtime in runtimes:
                try:
                    await runtime.areconcile()
                except (LedgerError, operations.NoSuchOperation) as error:
                    log.warning("Reconciliation is delayed. %s", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_requested.wait(), self._reconcile_interval)

    async def _poll_runs(self, graph: AgentGraph) -> None:
        is_failing = False
        while True:
            try:
                self._start_due_runs(graph.root_agent, await find_ready_runs(ASYNC_IO, graph))
                is_failing = False
            except LedgerError as error:
                log.log(logging.DEBUG if is_failing else logging.WARNING, "Runs cannot be resumed for now. %s", error)
                is_failing = True
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def _start_due_runs(self, agent: AgentConfig, ready_runs: dict[str, Principal]) -> None:
        """Start each ready run that has capacity. One that stays ready after an attempt is retried with backoff."""
        run_ids = (*ready_runs, *self._tasks)
        self._schedules = {run_id: self._schedules.get(run_id) or _RetrySchedule() for run_id in run_ids}
        for run_id, principal in ready_runs.items():
            schedule = self._schedules[run_id]
            is_due = schedule.due_time <= time.monotonic() and run_id not in self._tasks
            if is_due and len(self._tasks) < self._concurrency:
                cancellation = CancellationToken()
                runner = Runner(ASYNC_IO, agent, principal, cancellation).with_run_id(run_id)
                self._tasks[run_id] = asyncio.create_task(self._execute_run(runner, schedule)), cancellation

    async def _execute_run(self, runner: Runner, schedule: _RetrySchedule) -> None:
        try:
            if run := await _resume_run(runner, has_caller=False):
                log.info("Resumed %s, which is now %s", run.id, run.status)
            else:
                schedule.due_time = time.monotonic() + schedule.backoff.next_delay()
        finally:
            del self._tasks[runner.run_id]

    async def _drain_tasks(self, reconciliation: asyncio.Task[None]) -> None:
        """Wait for the work in progress. After `drain` seconds, wait only for running calls, for up to one lease."""
        tasks = [reconciliation, *(task for task, _ in self._tasks.values())]
        await asyncio.wait(tasks, timeout=self._drain_seconds)
        for task, cancellation in self._tasks.values():
            if cancellation.cancel():
                task.cancel()
        await asyncio.wait(tasks, timeout=self._runtime.lease)
        for task in tasks:
            task.cancel()
