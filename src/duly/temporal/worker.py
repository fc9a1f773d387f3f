"""The worker process: it serves the activities, schedules reconciliation, and wakes the workflows of waiting runs."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import temporalio.worker
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleUpdate,
)
from temporalio.service import RPCError, RPCStatusCode

from duly.agent import Agent
from duly.concurrency import ASYNC_IO, run_until_signal
from duly.core.errors import is_finite_number
from duly.ledger import LedgerError, runs
from duly.runtime import Runtime
from duly.temporal.activity_definitions import (
    ReconcileActivity,
    RunActivity,
    activities,
    get_heartbeat_interval,
    get_heartbeat_timeout,
    reject_run,
)
from duly.temporal.connection import FleetError, TemporalConnection, get_shared_runtimes
from duly.temporal.workflows import RECONCILE_NAME, WAKE_SIGNAL, ReconcileWorkflow, RunWorkflow

log = logging.getLogger("duly.worker")

WAKE_BATCH_SIZE = 100
MAX_CONCURRENT_SIGNALS = 10
MIN_WAKE_POLL_SECONDS = 0.5
MAX_WAKE_POLL_SECONDS = 10.0
WAKE_POLL_TO_QUERY_RATIO = 50  # so that many waiting runs do not keep the database busy


class Worker:
    """Executes an agent's runs, or serves a runtime's tools as activities. In both cases it also reconciles.

    Args:
        app: An `Agent` or a `Runtime`, with a PostgreSQL ledger.
        address: Temporal's `host:port`, or a connected `Client`. Default: Temporal's own settings.
        namespace: Default: Temporal's own settings, else `default`.
        task_queue: One for each application. Default: `TEMPORAL_TASK_QUEUE`, else `duly`.
        concurrency: The maximum number of runs or calls that it executes at once. Waiting runs do not count.
        drain: Seconds that its runs have to end after a stop is requested. The rest continue on another worker.
        reconcile_every: The interval of the task queue's reconciliation schedule, in seconds.

    Raises:
        ValueError: A number is out of range.
        LedgerError: The runtimes do not all use the same PostgreSQL ledger.
        FleetError: Temporal's settings are invalid.
    """

    def __init__(
        self,
        app: Agent[Any] | Runtime,
        address: str | Client | None = None,
        *,
        namespace: str | None = None,
        task_queue: str | None = None,
        concurrency: int = 100,
        drain: float = 20,
        reconcile_every: float = 10,
    ) -> None:
        bounds = ("concurrency", concurrency, 1), ("drain", drain, 0), ("reconcile_every", reconcile_every, 1)
        for name, value, minimum in bounds:
            if not is_finite_number(value) or value < minimum:
                raise ValueError(f"`{name}` must be a number, {minimum} or more, not {value!r}.")
        self._app, self._runtimes = app, get_shared_runtimes(app)
        self._connection = TemporalConnection(address, namespace, task_queue)
        self.ledger = self._runtimes[0].ledger
        self._concurrency, self._drain_seconds, self._reconcile_interval = concurrency, drain, reconcile_every
        self._heartbeat_timeout = get_heartbeat_timeout(max(runtime.lease for runtime in self._runtimes))

    def run(self) -> None:
        """Work until SIGTERM or Ctrl-C, and then drain."""
        run_until_signal(self.arun)

    async def arun(self) -> None:
        """Work until cancelled, and then drain."""
        connection = self._connection
        client = await connection.get_client()
        await self.ledger.write(ASYNC_IO, lambda transaction: None)  # fail now if the ledger is not writable
        await self._upsert_reconcile_schedule()
        worker = self._create_sdk_worker(client)
        worker_task, wake_task = asyncio.create_task(worker.run()), asyncio.create_task(self._poll_wake_events())
        log.info(
            "Working on the task queue %s, namespace %s, %s",
            connection.task_queue,
            connection.namespace,
            connection.address,
        )
        try:
            done, _ = await asyncio.wait([worker_task, wake_task], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            wake_task.cancel()
            if not worker_task.done():
                log.info("Draining, for up to %g seconds", self._drain_seconds)
                await worker.shutdown()

    def _create_sdk_worker(self, client: Client) -> temporalio.worker.Worker:
        definitions: list[Callable[..., Any]] = [ReconcileActivity(self._runtimes).reconcile_runtimes]
        if isinstance(self._app, Agent):
            # Its tools are not served: anyone who can start a workflow could then call them as any principal.
            definitions.append(RunActivity(self._app, self._runtimes[0], self._connection.qualified_queue).execute_run)
        else:
            definitions += [*activities(self._app), reject_run]
        heartbeat_interval = timedelta(seconds=get_heartbeat_interval(self._heartbeat_timeout))
        return temporalio.worker.Worker(
            client,
            task_queue=self._connection.task_queue,
            workflows=[RunWorkflow, ReconcileWorkflow],
            activities=definitions,
            max_concurrent_activities=self._concurrency,
            graceful_shutdown_timeout=timedelta(seconds=self._drain_seconds),
            max_heartbeat_throttle_interval=heartbeat_interval,
            # A workflow's next task is first offered to the worker that had the previous one, which may be dead.
            sticky_queue_schedule_to_start_timeout=max(heartbeat_interval, timedelta(seconds=1)),
        )

    async def _upsert_reconcile_schedule(self) -> None:
        """Create or update the task queue's one schedule. A paused schedule stays paused."""
        task_queue = self._connection.task_queue
        name = f"duly-reconcile-{task_queue}"
        action = ScheduleActionStartWorkflow(RECONCILE_NAME, self._heartbeat_timeout, id=name, task_queue=task_queue)
        spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=self._reconcile_interval))])
        async with self._connection.use_client() as client:
            try:
                await client.create_schedule(name, Schedule(action, spec))  # by default, its actions do not overlap
            except ScheduleAlreadyRunningError:
                await client.get_schedule_handle(name).update(
                    lambda current: ScheduleUpdate(replace(current.description.schedule, action=action, spec=spec))
                )

    async def _poll_wake_events(self) -> None:
        """Signal the workflows of runs that can continue, until cancelled. An approver writes only to the ledger.

        An event is acknowledged after its signal is sent, and a duplicate signal is harmless.
        """
        list_events = partial(runs.list_wake_events, queue=self._connection.qualified_queue, count=WAKE_BATCH_SIZE)
        while True:
            started_at = time.monotonic()
            try:
                events = await self.ledger.read(ASYNC_IO, list_events)
                delay = max(MIN_WAKE_POLL_SECONDS, WAKE_POLL_TO_QUERY_RATIO * (time.monotonic() - started_at))
                if events:
                    jobs = [partial(self._wake_workflow, run_id) for run_id in {event.run_id for event in events}]
                    await ASYNC_IO.gather(jobs, MAX_CONCURRENT_SIGNALS)
                    await self.ledger.write(ASYNC_IO, partial(runs.acknowledge_wake_events, events=events))
            except (LedgerError, FleetError) as error:
                log.warning("Waiting runs cannot be woken for now. %s", error)
                events, delay = [], 1.0
            if len(events) < WAKE_BATCH_SIZE:
                await asyncio.sleep(min(delay, MAX_WAKE_POLL_SECONDS))

    async def _wake_workflow(self, run_id: str) -> None:
        async with self._connection.use_client() as client:
            try:
                await client.get_workflow_handle(self._connection.get_workflow_id(run_id)).signal(WAKE_SIGNAL)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:  # a cancelled or terminated workflow stays closed
                    raise
